"""Dense matrix multiplication: mm, bmm, addmm and linear."""
