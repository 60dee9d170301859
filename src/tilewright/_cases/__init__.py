"""Problems as people name them, such as `mm 512x4096x4096`, and as calls pose them."""
