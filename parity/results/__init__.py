"""Results as plain data, and as text. Nothing here imports torch."""
