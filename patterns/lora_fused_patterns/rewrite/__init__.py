"""What every rule needs to replace a region of a graph."""
