"""The `torch.compile` backend sends a whole model's products to our ops."""
