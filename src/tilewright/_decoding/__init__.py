"""`tilewright.decode`: transformers' generation loop, as one CUDA graph that is replayed."""
