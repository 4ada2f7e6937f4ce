"""What only generating may do to its graphs: lower a layer once, record a step, and repeat it unchecked."""
