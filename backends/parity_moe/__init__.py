"""Mixture-of-experts layers for pytest-parity, in one process or expert-parallel."""

from parity_moe.backend import MoE
from parity_moe.recording import record_routes

__all__ = ["MoE", "record_routes"]
