"""Exploring: a second search that starts from the author's config, and invents others."""
