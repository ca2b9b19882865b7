"""Turning the bytes of a file into text. The standard library knows the byte-order marks, and drops them."""

import codecs
import json

UTF8 = codecs.lookup("utf-8-sig")
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # as `detect_encoding` names those with a mark


def codec_of(head: bytes, encoding: str | None = None) -> codecs.CodecInfo:
    """For a file that begins so. Only a byte-order mark beats `encoding`, though "utf-16" leaves the order open."""
    shown = json.detect_encoding(head[:4])
    is_sure = shown in _MARKED or shown.startswith(f"{encoding}-")
    return codecs.lookup(shown if is_sure or not encoding else encoding)


def decode(data: bytes, codec: codecs.CodecInfo | None = None, errors: str = "strict") -> str:
    """Without a codec, `data` is a whole file in UTF-8, UTF-16 or UTF-32."""
    return (codec or codec_of(data)).decode(data, errors)[0]
