"""Where adapters lie, which slot each has, and what has changed. PEFT's parameters are never moved."""
