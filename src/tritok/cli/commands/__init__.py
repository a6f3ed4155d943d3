"""One module a subcommand, each with the functions `add_arguments` and `run`."""
