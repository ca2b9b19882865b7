"""Tokenize a corpus once, then stream it into a training loop through io_uring."""

from .config import Config
from .dataset import Dataset, Mixture, open_dataset
from .errors import PlastError
from .loader import Loader
from .prepare import pretokenize
from .stream import TextStream
from .tokenizer.chat import Chat
from .tools.inspection import Inspector

__version__ = "0.2.0"
__all__ = [
    "Chat",
    "Config",
    "Dataset",
    "Inspector",
    "Loader",
    "Mixture",
    "PlastError",
    "TextStream",
    "open_dataset",
    "pretokenize",
]
