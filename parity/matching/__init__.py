"""Decides which of the candidate's tensors is which of the reference's. Nothing here runs a model."""
