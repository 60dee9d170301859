"""This package holds every use of torch's private API, each with its reason."""
