"""The `embedding` family: look-ups with overrides, the heads tied to them, and LoRA on them."""
