"""Results as a terminal table, JSON and HTML. Nothing here imports torch."""
