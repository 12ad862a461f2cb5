"""Check a lazy reference a block at a time. Each stage is judged as an item of its own, on all the examples."""
