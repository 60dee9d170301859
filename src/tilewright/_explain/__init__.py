"""Why a problem gets the kernel that it gets."""
