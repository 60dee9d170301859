"""The performance model predicts a tiled kernel's time, with no GPU."""
