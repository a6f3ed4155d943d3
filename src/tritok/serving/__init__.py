"""One request's whole trip. It knows no client's protocol, and nothing of Triton's Python API."""
