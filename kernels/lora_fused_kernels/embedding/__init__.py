"""The `embedding` family: look-ups in several tables, their gradient, and the heads that go with them."""
