"""`tritok check --url`: what is asked of a running server, and how its answers are judged."""
