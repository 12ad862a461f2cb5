"""Build one side of an example, run it, and record what it did."""
