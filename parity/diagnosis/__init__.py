"""Explaining a failure: what kind of fault it is, and where it starts."""
