"""Text to ids, and back."""

from .loading import load, of_dataset, stored_in
from .tokenizer import SPECIAL_TOKENS, Tokenizer

__all__ = ["SPECIAL_TOKENS", "Tokenizer", "load", "of_dataset", "stored_in"]
