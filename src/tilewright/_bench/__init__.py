"""The published figures: our ops beside their peers, in one run."""
