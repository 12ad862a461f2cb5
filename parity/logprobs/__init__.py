"""Whether the log-probabilities that a sampler reports are those of the model."""
