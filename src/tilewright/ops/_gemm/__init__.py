"""The tiled products share this code: kernel families, epilogues, spaces, plans and their work."""

# It is part of each such op's version, so a new one drops the stored results of them all.
VERSION = "fac87d743b5f0ece"
