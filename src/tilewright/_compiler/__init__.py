"""Whole models: the `torch.compile` backend and its graph passes."""
