"""Tunes anyone's Triton kernel: the decorator, and `install`."""
