"""The models that Triton loads, the launcher, and what is peculiar to Triton's releases."""
