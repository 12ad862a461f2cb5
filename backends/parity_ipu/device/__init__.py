"""What runs in the worker: on Python 3.8, with NumPy 1.x and `popxl`, and without torch."""
