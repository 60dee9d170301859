"""`conv2d`, `conv_transpose2d` and `best_conv_layout`."""
