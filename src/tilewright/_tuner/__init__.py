"""The tuner goes from a problem to a choice: by the store, or else by a search or a prediction."""
