"""A plain web server. It may have no listings, and may ignore ranges."""

import base64
import html
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin

from ...config import Config
from ...errors import ArgumentError
from . import urls
from .client import client_of, entry_of, origin_of
from .retrying import Failure
from .store import FOLDER, UNSEEN, Entry, Listing, Range, Store, nonce

_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'?#]+)["']""", re.IGNORECASE)
_NO_FILE = re.compile(r"(/[^/.]+|\.(php|aspx?|ashx|cgi|jsp))$")
_MAX_PAGE_BYTES = 64 * 2**20


def headers_in(options: Mapping[str, Any]) -> dict[str, str] | None:
    """The headers that fsspec's options for HTTP stand for, or None if they ask for more."""
    flat = {**options, **options.get("client_kwargs", {})}
    if not flat.keys() <= {"headers", "auth", "trust_env", "client_kwargs"}:
        return None
    return dict(flat.get("headers") or {}) | (_basic(":".join(flat["auth"][:2])) if flat.get("auth") else {})


def _basic(login: str) -> dict[str, str]:
    return {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}


class WebStore(Store):
    lists_versions = False

    def __init__(self, origin: str, config: Config, headers: dict[str, str]) -> None:
        super().__init__(origin, config)
        self._headers = headers
        self._named: dict[str, tuple[urls.Parts, str]] = {}  # what the user gave, and its path as it was spelled
        self._nonce = nonce()

    def admit(self, parts: urls.Parts, spelled: str) -> None:
        """Keep the credentials of a URL. They hold for what lies below it, and else for its neighbours."""
        known = self._named.setdefault(parts.address, (parts, spelled))[0]
        if known.query != parts.query:
            raise ArgumentError(f"{parts.address} is named twice, with different queries. Open each on its own.")

    def identity(self, url: str) -> Any:
        """The URL without credentials. In `/download?token=...` the token may select the file, so add a nonce."""
        query = self._nearest(url).query
        unsure = url in self._named and urls.has_token(query) and _NO_FILE.search(url)
        return [url, urls.without_signature(query), *([self._nonce] if unsure else [])]

    def probe(self, url: str) -> Entry | None:
        def request() -> Entry | None:
            try:  # not HEAD, which a signed link does not allow
                with self._get(url, {"Range": "bytes=0-0"}) as (reply, final):
                    is_page = reply.headers.get("content-type", "").startswith("text/html")
                    is_folder = final.partition("?")[0].endswith("/") or (is_page and "." not in url.rpartition("/")[2])
                    return None if is_folder else entry_of(reply)
            except Failure as failure:
                if failure.status == 416:
                    return Entry(0, "")
                if failure.status in (404, 410):
                    return None
                raise

        return self.attempt(f"open {url}", request)

    def listing(self, folder: str, deep: bool) -> Listing | None:
        def request() -> Listing | None:
            try:
                with self._get(f"{folder}/", {}) as (reply, final):
                    if not reply.headers.get("content-type", "").startswith("text/html"):
                        return None
                    page, base = reply.read(_MAX_PAGE_BYTES), final.partition("?")[0]
                    if reply.read(1):
                        raise Failure("its index page is too long", 413)
            except Failure as failure:
                if failure.may_pass or failure.status in (401, 413):
                    raise
                return None
            links = (urljoin(base, html.unescape(link)) for link in _LINK.findall(page.decode(errors="replace")))
            names = (unquote(link[len(base) :]) for link in links if link.startswith(base))
            found: Listing = {name.rstrip("/"): FOLDER if name.endswith("/") else UNSEEN for name in names}
            return {name: kind for name, kind in found.items() if name.strip(".") and "/" not in name} or None

        return None if deep else self.attempt(f"list {folder}", request)

    def read(self, url: str, entry: Entry, wanted: Range) -> tuple[Iterator[bytes], Entry]:
        return client_of(self).read(*self._signed(url), wanted)[:2]

    def write(self, folder: str, first_remove: Sequence[str], files: Sequence[Path], last: Path | None) -> None:
        raise AssertionError("a web address is refused as a destination")

    def _get(self, url: str, headers: Mapping[str, str]) -> Any:
        link, private = self._signed(url)
        return client_of(self).get(link, headers, private)

    def _nearest(self, url: str) -> urls.Parts:
        while url not in self._named and len(url) > len(self.origin):
            url = url.rpartition("/")[0]
        return self._named.get(url, next(iter(self._named.values())))[0]

    def _signed(self, url: str) -> tuple[str, dict[str, str]]:
        _, login, query = self._nearest(url)
        path = self._named[url][1] if url in self._named else quote(url[len(origin_of(url)) :], "/@:=+,")
        return f"{self.origin}{path}{query and '?'}{query}", (_basic(unquote(login)) if login else {}) | self._headers
