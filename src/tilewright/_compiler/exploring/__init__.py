"""Explores the kernels that Inductor generates, where they are far from the card's bandwidth."""
