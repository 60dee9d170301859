"""The tiled products share this code: kernel families, epilogues, spaces, plans and their work."""
