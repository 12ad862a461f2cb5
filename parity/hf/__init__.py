"""Everything that needs transformers, which no other part of parity imports. It is imported only on use."""

from parity.hf.loading import pretrained
from parity.hf.stepping import generate as generate
from parity.hf.stepping import is_model as is_model
from parity.hf.stepping import step as step

__all__ = ["pretrained"]
