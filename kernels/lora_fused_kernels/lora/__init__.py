"""Multi-LoRA ops: each op, its plain reference, its CPU form and its Triton kernels."""
