"""These put our ops into a model's layers, and load quantised checkpoints onto them."""
