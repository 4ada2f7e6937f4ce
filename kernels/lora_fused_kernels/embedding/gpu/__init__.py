"""The embedding ops in Triton."""
