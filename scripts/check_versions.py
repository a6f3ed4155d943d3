#!/usr/bin/env python3
"""`tritok check` from a checkout, on a Python with nothing installed. It takes the same options."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("tritok: error: This needs Python 3.10 or later.")
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "src"))
    from tritok.cli import main

    sys.exit(main(["check", *sys.argv[1:]]))
