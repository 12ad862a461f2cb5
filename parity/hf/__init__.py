"""Everything that needs transformers, which no other part of parity imports. It is imported only on use."""

from parity.execution.transformers_cache import generate as generate
from parity.execution.transformers_cache import is_model as is_model
from parity.execution.transformers_cache import step as step
from parity.hf.loading import pretrained

__all__ = ["pretrained"]
