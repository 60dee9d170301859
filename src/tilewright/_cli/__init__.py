"""The `tilewright` command has one module for each subcommand."""
