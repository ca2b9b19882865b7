"""A `tiktoken.Encoding` as a `tokenizer.json`, so that a dataset can bring it along like any other tokenizer."""

import re
from typing import Any

import orjson

from ..errors import ArgumentError
from . import byte_level, families
from .comparison import AWKWARD
from .encoders import Form, make_encoder

# tiktoken's own ways to write two splits that fastokens knows.
_R50K = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
_CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
_GOES_ON_AFTER_A_LINE = re.compile(rb"[\r\n][^\r\n]+\Z")


def definition(encoding: Any) -> bytes:
    ranks, pattern = encoding._mergeable_ranks, encoding._pat_str
    if pattern == _R50K:
        pattern = families.GPT_2
    # Unlike Llama 3's, this pattern keeps trailing whitespace in one piece. That changes ids only if some token
    # continues after a line break.
    if pattern == _CL100K and not any(map(_GOES_ON_AFTER_A_LINE.search, ranks)):
        pattern = families.LLAMA_3
    # To tokenizers, `{1,3}+` is a repeated repeat, and `$` the end of any line.
    pattern = pattern.replace("{1,3}+|", "{1,3}|").replace(r"\s++$", r"\s++\z")
    parsed = byte_level.from_ranks(ranks, pattern, encoding._special_tokens)
    # Special and unused ids stand in the vocabulary too. If the pattern leaves the name of one in a single piece,
    # tokenizers gives that text its id, and tiktoken does not.
    ordinary = set(ranks.values())
    names = [name for name, number in parsed["model"]["vocab"].items() if number not in ordinary]
    texts = [*AWKWARD, *names, *(f"a\n{name}\n1" for name in names)]
    content = orjson.dumps(parsed)
    try:
        ours = make_encoder(content).encode(texts, Form())[0].tolist()
    except Exception:  # the older API raises plain Exception
        ours = None
    if ours != [token for text in texts for token in encoding.encode_ordinary(text)]:
        raise ArgumentError(
            f"tokenizers does not split text as the tiktoken encoding {encoding.name!r} does, so the ids would differ. "
            "Encode the texts yourself, and pass the rows of ids to pretokenize with tokenizer=None."
        )
    return content
