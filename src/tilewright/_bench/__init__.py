"""These suites measure the published figures, each beside its peer. Only `bench` uses them."""
