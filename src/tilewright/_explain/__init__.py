"""An explanation says why a problem gets the kernel that it gets."""
