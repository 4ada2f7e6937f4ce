"""The LoRA ops as pure JAX functions."""
