"""What the reference computes, how exactly, and how far rounding alone can move it."""
