"""The store keeps tuning results on disk, and a bundle ships them."""
