"""Text to ids, and back."""

from .loading import load, of_dataset, stored_in
from .tokenizer import Tokenizer

__all__ = ["Tokenizer", "load", "of_dataset", "stored_in"]
