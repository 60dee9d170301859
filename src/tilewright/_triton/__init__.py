"""This package holds every use of Triton's private API, and what differs between its versions."""
