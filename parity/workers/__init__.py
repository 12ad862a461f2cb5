"""Local worker processes: starting, calling with a deadline, logs and clean-up."""
