"""Sizes, a seed, and the weights and inputs that follow from them. Only `search` knows Hypothesis."""
