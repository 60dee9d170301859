"""Reads files of problems, and tunes them ahead of their use, here or on a cluster."""
