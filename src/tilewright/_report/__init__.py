"""The report is one self-contained page about a store."""
