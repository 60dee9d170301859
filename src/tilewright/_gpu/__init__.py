"""Probing, compiling for, launching on and timing a GPU."""
