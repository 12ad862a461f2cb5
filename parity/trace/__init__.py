"""Builds one side, runs it, and records its tensors in a `Trace`."""
