"""Turning pairs of tensors into verdicts."""
