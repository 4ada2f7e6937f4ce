"""What a prepared model does for those that call it: PEFT, `generate`, trainers and diffusers."""
