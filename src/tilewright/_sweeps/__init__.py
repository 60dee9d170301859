"""A sweep holds the times of a whole space. The model is fitted and scored on sweeps."""
