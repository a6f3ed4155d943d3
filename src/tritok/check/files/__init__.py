"""The guard, which checks engines, runtimes and repositories. It needs only the standard library."""
