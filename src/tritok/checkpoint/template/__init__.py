"""A checkpoint's chat template: finding it, running it safely, and learning what it accepts."""
