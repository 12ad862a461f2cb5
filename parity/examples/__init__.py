"""Choosing what to run: sizes and a seed. Only `search` knows Hypothesis."""
