"""The decorator and `install` tune anyone's Triton kernel."""
