"""The state that PyTorch keeps around a call, most of which only its private API can read."""
