"""Text to ids, and back.

The modules here share a few words:

- A definition is the content of a `tokenizer.json`. None stands for the built-in `bytes` tokenizer.
- The reference is the installed `tokenizers` library. Its ids are the right ones, and fastokens must match them.
- Markers are the tokens that give structure: the BOS and EOS around a document, and those of a chat template.
- Text spells a token if it contains that token's string, such as "<|endoftext|>".
- The awkward text is a fixed test text on which libraries are likely to disagree (`comparison.py`).
"""

from .loading import fitting, load, of_dataset, stored_in
from .tokenizer import SPECIAL_TOKENS, Tokenizer

__all__ = ["SPECIAL_TOKENS", "Tokenizer", "fitting", "load", "of_dataset", "stored_in"]
