"""One self-contained page about a store."""
