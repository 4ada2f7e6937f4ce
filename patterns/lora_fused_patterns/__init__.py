"""Private: the canonical view of a graph, the rules that match in it, and the driver that edits it."""
