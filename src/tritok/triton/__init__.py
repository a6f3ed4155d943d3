"""The tensor contract, the models that Triton loads, the repository writer and the launcher."""
