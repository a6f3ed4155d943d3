"""The classes that Triton's Python backend loads. Only these modules can import its API, and only inside Triton."""
