"""One module a subcommand, each with a `register` function."""
