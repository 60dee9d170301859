"""`tilewright.tune` chooses a config for any Python function that launches kernels."""
