import sys

from tritok.cli import main

sys.exit(main())
