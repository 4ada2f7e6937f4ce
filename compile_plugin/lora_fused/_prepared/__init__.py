"""Prepared models: adapters in banks, and routing as a tensor. Importing this package imports PEFT."""
