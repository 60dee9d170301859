"""The `tilewright` command: one module a subcommand."""
