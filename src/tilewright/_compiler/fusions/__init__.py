"""These find the parts of a transformer layer that a fused product can take over."""
