"""The merge ops in Triton."""
