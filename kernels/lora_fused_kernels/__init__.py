"""Private: the `torch.ops.lora_fused` ops and their kernels. Public names are in `lora_fused.ops`."""
