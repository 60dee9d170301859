"""These probe a GPU, compile for it, launch on it and time it."""
