"""Checks a GGUF file against its original, and llama.cpp's arithmetic on it. docs/gguf.md shows how."""

from parity_gguf.backend import LlamaCpp

__all__ = ["LlamaCpp"]
