"""The search finds the fastest right candidate, on a bench that owns the clock."""
