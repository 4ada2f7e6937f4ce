"""The `lora` family: adapters added to a projection, and gather-matmuls."""
