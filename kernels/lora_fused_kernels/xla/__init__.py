"""What every family needs on an XLA device. Only `bridge` and `routing` import jax."""
