"""The adapter, and one example on one backend: run both sides, and hand what they gave to `compare`."""
