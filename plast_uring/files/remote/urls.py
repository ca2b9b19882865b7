"""Telling a URL's address, which may be shown and stored, from its credentials."""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote

WEB = ("http", "https")
_URL = re.compile(r"([a-z][a-z0-9+]*::)*[a-z][a-z0-9+]*://", re.IGNORECASE)
_SIGNATURE = re.compile(r"x-(amz|goog)-.*|expires|policy|signature|key-pair-id|.*access(key)?id", re.IGNORECASE)
_AZURE = re.compile(r"s[a-z]{1,2}|s[kcau][a-z]+")  # beside `sig`
_TOKEN = re.compile(r".*(sig|token|key|auth|secret|pass|credential).*", re.IGNORECASE)
# A password may hold what would end the host. Before the @ of other schemes there may be a container or a Hub dataset.
_LOGIN = r"[^/:@?#\[]*:(?![0-9]+(?:[/?#]|$))[^@]*(?:@[^/@?#]*)*"


class Parts(NamedTuple):
    address: str
    login: str = ""  # "user:password", quoted
    query: str = ""

    @property
    def scheme(self) -> str:
        return self.address.partition(":")[0]


def is_url(path: Any) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


def split(url: str) -> Parts:
    scheme, _, rest = url.partition("://")
    scheme, login, query = scheme.lower(), "", ""
    if match := re.match(rf"([^/?#]*|{_LOGIN})@" if scheme in WEB else rf"({_LOGIN})@", rest):
        login, rest = match[1], rest[match.end() :]
    if scheme in WEB:
        rest, _, query = rest.partition("#")[0].partition("?")
    return Parts(f"{scheme}://{unquote(rest) if scheme in WEB else rest}", login, query)


def without_signature(query: str) -> list[str]:
    """The fields that may choose the content."""
    return [field for field in _unsigned(query) if not _TOKEN.fullmatch(field.partition("=")[0])]


def has_token(query: str) -> bool:
    """Whether a field looks like a credential, and is no part of a cloud's signature."""
    return _unsigned(query) != without_signature(query)


def _unsigned(query: str) -> list[str]:
    fields = [(field.partition("=")[0], field) for field in query.split("&") if field]
    azure = "sig" in dict(fields)
    return [field for name, field in fields if not (_SIGNATURE.fullmatch(name) or (azure and _AZURE.fullmatch(name)))]


def glob_pattern(part: str) -> bool:
    return re.search(r"[*?\[]", part) is not None
