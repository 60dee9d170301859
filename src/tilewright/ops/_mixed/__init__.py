"""`mixed_mm`: 16-bit activations by int8 or int4 weights."""
