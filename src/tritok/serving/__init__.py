"""The steps of one request. It knows no client's protocol, and nothing of Triton's Python API."""
