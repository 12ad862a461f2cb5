"""Everything that needs transformers, which no other part of parity imports. It is imported only on use."""

from parity.hf.loading import pretrained
from parity.trace.transformers_cache import generate as generate
from parity.trace.transformers_cache import is_model as is_model
from parity.trace.transformers_cache import step as step

__all__ = ["pretrained"]
