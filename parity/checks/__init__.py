"""The adapter, and one example on one backend. Start reading at `example.py`."""
