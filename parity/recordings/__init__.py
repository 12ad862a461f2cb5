"""A run of a model that was saved, with its budgets, as the reference for later runs."""
