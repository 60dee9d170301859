"""The framework takes any op from its function to a launch. `registry` says what one must have."""
