"""Pairs go in, and comparisons come out. Nothing here runs a model."""
