"""The parts of `scripts/gpu_smoke`. They import only the standard library until a server runs."""
