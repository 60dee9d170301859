"""Lists of problems: reading them, and tuning them ahead of their use."""
