"""The way from a public function to a launch, for the ops beside the dense matmul."""
