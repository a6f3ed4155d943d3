"""What clients, tritok's processes and the engine agree on: fields, tensors, messages and each release's abilities."""
