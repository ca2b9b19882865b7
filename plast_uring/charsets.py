"""Turning the bytes of a file into text. The standard library knows the byte-order marks, and drops them."""

import codecs
import json

UTF8 = codecs.lookup("utf-8-sig")


def codec_of(head: bytes, encoding: str | None = None) -> codecs.CodecInfo:
    """For a file that begins so. `encoding` counts only if it does not show its own, as a byte-order mark does."""
    shown = json.detect_encoding(head[:4])
    return codecs.lookup(encoding if encoding and shown == "utf-8" else shown)


def decode(data: bytes, codec: codecs.CodecInfo | None = None, errors: str = "strict") -> str:
    """Without a codec, `data` is a whole file in UTF-8, UTF-16 or UTF-32."""
    return (codec or codec_of(data)).decode(data, errors)[0]
