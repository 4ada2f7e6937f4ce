"""Reports: what was rewritten, what was not, and whether it is right."""
