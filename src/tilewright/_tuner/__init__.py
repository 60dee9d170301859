"""From a problem to a choice: the store first, then a search or a prediction."""
