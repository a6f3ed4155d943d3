"""The worker of the double: it answers each byte, which stands for a forward pass."""

import os
import time

if os.environ.get("LLM_DOUBLE_FAULT") == "start":
    time.sleep(1)
else:
    while byte := os.read(0, 1):
        os.write(1, byte)
