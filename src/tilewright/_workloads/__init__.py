"""A workload is a list of problems, which this package reads and tunes ahead of their use."""
