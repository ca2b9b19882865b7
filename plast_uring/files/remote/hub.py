"""A repository on the Hugging Face Hub, at one commit."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import orjson
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ...config import Config
from ...errors import ArgumentError
from .client import client_of, origin_of
from .retrying import Failure, UnreachableError, refusal
from .store import FOLDER, Entry, Listing, Range, Store

T = TypeVar("T")
_ORIGIN = re.compile(
    r"hf://(?:(dataset|space|model)s/)?([^/@]+/[^/@]+)(?:@(refs/convert/[\w-]+|refs/pr/[0-9]+|[^/]+))?(?=/|$)"
)
_NEXT = re.compile(r'<([^>]+)>;\s*rel="next"')


def origin_in(url: str) -> str:
    if f"{url}/".startswith("hf://buckets/"):
        raise ArgumentError(
            f"{url} is a storage bucket of the Hub, which plast_uring cannot use. Copy the files to a repository "
            "(hf://datasets/OWNER/NAME) or to a local folder."
        )
    if not (match := _ORIGIN.match(url)) or match[2] in ("datasets", "spaces") or match[2].startswith("datasets/"):
        raise ArgumentError(f"{url} names no repository. Write hf://datasets/OWNER/NAME, or NAME@REVISION, and a path.")
    return match[0]


class HubStore(Store):
    immutable = True
    files_at_once = 100  # both as the Hub advises
    files_in_folder = 10_000

    def __init__(self, origin: str, config: Config, options: Mapping[str, Any]) -> None:
        super().__init__(origin, config)
        match = _ORIGIN.match(origin)
        assert match is not None
        self._type, self._repo, self.revision = match[1] or "model", match[2], unquote(match[3] or "main")
        self._endpoint = (options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        self._token = options.get("token")
        self.commit = self.revision if re.fullmatch("[0-9a-f]{40}", self.revision) else ""

    def identity(self, url: str) -> Any:
        return [self._endpoint.rpartition("@")[2], self._type, self._repo, self.below(url)]

    def resolve(self) -> str:
        """The commit at which the revision stands now."""

        def ask(api: HfApi) -> Any:
            where: dict[str, Any] = {"repo_type": self._type, "revision": self.revision, "expand": ["sha"]}
            return api.repo_info(self._repo, timeout=self.config.fetch_timeout, **where).sha

        return str(self._call(f"open {self.origin}", ask))

    def probe(self, url: str) -> Entry | None:
        raise AssertionError("a file of the Hub is found in its folder's listing")

    def listing(self, folder: str, deep: bool) -> Listing:
        """Not through the library, which has no timeout here, and would begin again after a failed page."""
        self._require_network(f"list {folder}")
        path = self.below(folder)
        link: str | None = (
            f"{self._endpoint}/api/{self._type}s/{self._repo}/tree/{self.commit}{path and '/'}{quote(path, safe='')}"
            f"?recursive={str(deep).lower()}&expand=false"
        )

        def page() -> tuple[list[Any], str | None]:
            assert link is not None
            try:
                with client_of(self).get(link, {}, self._private(link)) as (reply, _):
                    more = _NEXT.search(reply.headers.get("link", ""))
                    return orjson.loads(reply.read()), more and more[1]
            except orjson.JSONDecodeError:
                raise Failure("the reply is not JSON") from None
            except Failure as failure:
                if failure.status == 404 and path and not found:
                    return [], None
                raise

        found: Listing = {}
        while link:
            items, link = self.attempt(f"list {folder}", page)
            for item in items:
                if (name := item["path"]).startswith(path and f"{path}/"):
                    kind = Entry(item["size"], item["oid"]) if item["type"] == "file" else FOLDER
                    found[name[len(path) :].lstrip("/")] = kind
        return found

    def read(self, url: str, entry: Entry, wanted: Range) -> tuple[Iterator[bytes], Entry]:
        """The Hub limits how often it is asked, so the link to which it redirects is used for as long as it works."""
        self._require_network(f"read {url}")
        links: dict[str, Future[str]] = self.own("links", dict)
        while True:
            if (link := links.setdefault(url, mine := Future[str]())) is mine:  # other threads share the outcome
                try:
                    mine.set_result(self._link(url))
                except BaseException as error:
                    del links[url]
                    mine.set_exception(error if isinstance(error, Failure) else Failure("the request was interrupted"))
                    raise
            address = link.result()
            try:
                parts, seen, _ = client_of(self).read(address, self._private(address), wanted)
                return parts, entry._replace(size=seen.size)
            except Failure as failure:
                if failure.may_pass or link is mine:
                    raise
            if links.get(url) is link:  # it has expired
                links.pop(url, None)

    def write(self, folder: str, first_remove: Sequence[str], files: Sequence[Path], last: Path | None) -> None:
        """One commit if the files are few. Else several, in the order of the changes."""
        prefix, added = f"{self.below(folder)}/".lstrip("/"), {path.name: path for path in (*files, last) if path}
        step = self.files_at_once
        changes: list[tuple[str, Path | None]] = [*((name, None) for name in first_remove), *added.items()]

        def commit(part: dict[str, Path | None], api: HfApi) -> None:
            operations = [
                CommitOperationAdd(prefix + name, path) if path else CommitOperationDelete(prefix + name)
                for name, path in part.items()
            ]
            where: dict[str, Any] = {"repo_type": self._type, "revision": self.revision}
            api.create_commit(self._repo, operations, commit_message="Add token shards", **where)

        for first in range(0, len(changes), step):  # within a commit, adding a file takes the place of removing it
            self._call(f"write to {folder}", functools.partial(commit, dict(changes[first : first + step])))

    def _link(self, url: str) -> str:
        """The URL that the Hub redirects a download to. We ask without a range, so that it works for any range."""

        def is_on_hub(link: str) -> bool:  # a repository that was renamed leads to another such address
            return link.startswith(f"{self._endpoint}/") and "/resolve/" in link

        where: dict[str, Any] = {"repo_type": self._type, "revision": self.commit, "endpoint": self._endpoint}
        address = hf_hub_url(self._repo, self.below(url), **where)
        with client_of(self).get(address, {}, self._private(address), "HEAD", is_on_hub) as (_, link):
            return link

    def _private(self, link: str) -> dict[str, str]:
        """Made for each request, since the library renews a token that expires."""
        return build_hf_headers(token=self._token) if origin_of(link) == origin_of(self._endpoint) else {}

    def _require_network(self, action: str) -> None:
        if constants.HF_HUB_OFFLINE:
            raise UnreachableError(
                f"cannot {action}: HF_HUB_OFFLINE is set, and the cache lacks it. Unset HF_HUB_OFFLINE to download it."
            )

    def _call(self, action: str, function: Callable[[HfApi], T]) -> T:
        def request() -> T:
            try:
                return function(HfApi(endpoint=self._endpoint, token=self._token))
            except Exception as error:  # the library's releases differ in their HTTP client, and so in its errors
                if (reply := getattr(error, "response", None)) is not None:
                    detail = re.sub(r"\W", "", reply.headers.get("x-error-code", ""))
                    raise refusal(reply.status_code, reply.headers, detail) from None
                status = 400 if isinstance(error, ValueError | TypeError) else 0
                raise Failure(f"the request failed ({type(error).__name__})", status) from None

        self._require_network(action)
        return self.attempt(action, request)
