"""A graph as a few canonical operations, whatever its spelling. It changes nothing."""
