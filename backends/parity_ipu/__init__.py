"""Tensor parallelism on Graphcore IPUs through PopXL, for pytest-parity."""

from parity_ipu.backend import IPU
from parity_ipu.candidates import Graph, Layer, Program

__all__ = ["IPU", "Graph", "Layer", "Program"]
