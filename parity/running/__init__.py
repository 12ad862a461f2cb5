"""Driving examples through the stages, for a suite or for one call of `check`."""
