"""Triton kernels and their launches. Imported only when a GPU tensor reaches an op."""
