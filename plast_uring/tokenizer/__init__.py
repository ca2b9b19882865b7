"""Text to ids, and back."""

from .loading import fitting, load, of_dataset, stored_in
from .tokenizer import SPECIAL_TOKENS, Tokenizer

__all__ = ["SPECIAL_TOKENS", "Tokenizer", "fitting", "load", "of_dataset", "stored_in"]
