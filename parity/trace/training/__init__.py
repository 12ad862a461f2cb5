"""Runs a user's training loop on one side, and records what each step did."""
