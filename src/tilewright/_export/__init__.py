"""Writes the results of users' kernels in forms that need no tilewright to read."""
