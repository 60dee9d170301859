"""Every use of Triton's private API and every difference between its versions."""
