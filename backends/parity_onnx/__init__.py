"""Candidates that are ONNX graphs, run by onnxruntime."""

import os

# onnxruntime reads this when it is imported, and otherwise sends usage data to its makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from parity_onnx.backend import OnnxRuntime

__all__ = ["OnnxRuntime"]
