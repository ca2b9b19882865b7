"""Checks for the values that users pass. Each returns the value in its plain form."""

import difflib
import operator
import os
import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any

import numpy as np

from .errors import ArgumentError, ArgumentTypeError

PathLike = str | os.PathLike[str]
MAX_INT = 2**62  # leaves compiled code room to add two such values

_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])(i?)b|b)?\s*", re.IGNORECASE)
_TOKENS = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([kmbt])?\s*", re.IGNORECASE)


def integer(name: str, value: Any, low: int = 0, high: int = MAX_INT) -> int:
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}") from None
    if number < low:
        raise ArgumentError(f"{name} must be at least {low}, not {number}")
    if number > high:
        raise ArgumentError(f"{name} must be at most {high}, not {number}")
    return number


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if isinstance(value, str) and value in allowed:
        return value
    close = difflib.get_close_matches(str(value), allowed, n=1)
    hint = f". Did you mean {close[0]!r}?" if close else ""
    raise ArgumentError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}{hint}")


def size(name: str, value: Any, low: int = 1) -> int:
    """A number of bytes, or text such as "64MiB" (powers of 1024) or "2GB" (powers of 1000)."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(value)
        if not match:
            raise ArgumentError(f"{name} must be a size such as '64MiB', '2GB' or a number of bytes, not {value!r}")
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        value = int(Decimal(number) * (1024 if binary else 1000) ** power)
    return integer(f"{name} (in bytes)", value, low)


def tokens(name: str, value: Any, low: int = 0) -> int:
    """A number of tokens, or text such as "500M", "10B" or "1.8T"."""
    if isinstance(value, str):
        if not (match := _TOKENS.fullmatch(value)):
            raise ArgumentError(f"{name} must be a number, or text such as '500M', '10B' or '1.8T', not {value!r}")
        value = int(Decimal(match[1]) * 1000 ** " kmbt".index((match[2] or " ").lower()))
    elif isinstance(value, float) and value.is_integer():  # such as 10e9
        value = int(value)
    return integer(name, value, low)


def path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ArgumentTypeError(f"{name} must be a path, not {type(value).__name__}")
    text = os.fsdecode(value)
    if not text or "\0" in text:
        raise ArgumentError(f"{name} must be a path, not {text!r}")
    if re.match(r"[a-z][a-z0-9+]*://", text := text.removeprefix("file://")):
        scheme = text.partition(":")[0]  # the rest may hold credentials
        raise ArgumentError(f"{name} is a {scheme}:// URL, and must be a local path. Copy what it names first.")
    return os.path.expanduser(text)


def integer_dtype(name: str, value: Any) -> np.dtype[Any]:
    """A little-endian NumPy integer type."""
    try:
        dtype: np.dtype[Any] = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "iu" or not dtype.isnative:
        raise ArgumentError(f"{name} must be a little-endian integer type such as 'uint16' or 'int64', not {value!r}")
    return dtype
