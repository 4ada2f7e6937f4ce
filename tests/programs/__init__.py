"""Random programs for the rules, written as source so that a failure can be read."""
