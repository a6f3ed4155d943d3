"""The models that Triton loads, the repository writer and the launcher."""
