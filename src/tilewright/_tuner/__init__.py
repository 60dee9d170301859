"""Chooses a candidate for anything `Tunable`: from the store, by a search, or by a prediction."""
