"""A folder served on loopback: as a plain web server, and under the Hub's documented routes for datasets.

The folder `OWNER/NAME` is the dataset of that name, and is at a new commit whenever a file in it has changed.
"""

import base64
import contextlib
import hashlib
import http.server
import json
import re
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlencode

from .loopback import Loopback

_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|preupload|commit)/([^/]+)/?(.*))?")
_RESOLVE = re.compile(r"/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class WebServer(Loopback):
    ranges = etags = index_pages = True
    page_size = 1000
    token: str | None = None  # if set, the Hub's routes want it
    link_serial = 0  # signed links expire when it changes
    commit_files = 100  # the most that one commit may change
    refusal: str | None = None  # if set, uploads are forbidden with this explanation

    def __init__(self, root: Path) -> None:
        super().__init__(_Handler)
        self.root = root
        self.commits: dict[str, dict[str, str]] = {}  # each has the ids of its files' contents, by path

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients hang up when they have enough."""

    def commit(self, repo: str, revision: str) -> str | None:
        if revision != "main" or not (self.root / repo).is_dir():
            return revision if revision in self.commits else None
        files = sorted(path for path in (self.root / repo).rglob("*") if path.is_file())
        ids = {str(path.relative_to(self.root / repo)): _version(path) for path in files}
        commit = hashlib.sha1(json.dumps([repo, ids]).encode()).hexdigest()
        if commit not in self.commits:
            (self.root / ".blobs").mkdir(exist_ok=True)
            for path, blob in zip(files, ids.values(), strict=True):
                if not (self.root / ".blobs" / blob).exists():
                    shutil.copyfile(path, self.root / ".blobs" / blob)
            self.commits[commit] = ids
        return commit


def _version(path: Path) -> str:
    status = path.stat()
    return hashlib.sha1(repr((status.st_ino, status.st_size, status.st_ctime_ns)).encode()).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: WebServer

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if signed := path.startswith("/.blobs/") and parse_qs(query):
            bound = signed.get("range", [self.headers.get("range")])
            if signed["serial"] != [str(self.server.link_serial)] or bound != [self.headers.get("range")]:
                return self._send(403, b"", {})
        if not (match := _API.fullmatch(path) or _RESOLVE.fullmatch(path)):
            return self._file(self.server.root / unquote(path).replace("..", "").lstrip("/"), path)
        if self.server.token and self.headers.get("authorization") != f"Bearer {self.server.token}":
            return self._send(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        route, revision, inner = match.groups()[1:] if match.re is _API else ("resolve", *match.groups()[1:])
        if not (commit := self.server.commit(match[1], unquote(revision or "main"))):
            code = "RevisionNotFound" if (self.server.root / match[1]).is_dir() else "RepoNotFound"
            return self._send(404, b"{}", {"X-Error-Code": code})
        ids, inner = self.server.commits[commit], unquote(inner or "")
        if route == "resolve" and inner in ids:
            size = (self.server.root / ".blobs" / ids[inner]).stat().st_size
            linked = {"X-Repo-Commit": commit, "X-Linked-Etag": ids[inner], "X-Linked-Size": size}
            terms = urlencode({"serial": self.server.link_serial, "range": self.headers.get("range", "")})
            link = f"http://{self.headers['host']}/.blobs/{ids[inner]}?{terms}"  # it holds for that range alone, if any
            return self._send(302, b"", {"Location": link, **linked})
        if route in ("resolve", "tree"):
            return self._tree(ids if route == "tree" else {}, inner, path, parse_qs(query))
        if route in ("preupload", "commit") and self.server.refusal:
            return self._send(403, b"{}", {"X-Error-Message": self.server.refusal})
        if route == "commit" and len(body.splitlines()) - 1 > self.server.commit_files:
            return self._send(413, b"{}", {"X-Error-Message": "Too many files in one commit"})
        if route == "preupload":
            files = [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self._json({"files": files})
        if route == "commit":
            return self._commit(match[1], body)
        return self._json({"id": match[1], "sha": commit})

    do_HEAD = do_POST = do_GET

    def _tree(self, ids: dict[str, str], folder: str, path: str, query: dict[str, list[str]]) -> None:
        prefix, found = folder and f"{folder}/", {}
        for name, blob in ids.items():
            steps = name[len(prefix) :].split("/") if name.startswith(prefix) else []
            for depth in range(1, len(steps) + 1)[: None if query.get("recursive", [""])[0].lower() == "true" else 1]:
                size = (self.server.root / ".blobs" / blob).stat().st_size
                kind = {"type": "file", "size": size} if depth == len(steps) else {"type": "directory", "size": 0}
                found[prefix + "/".join(steps[:depth])] = {"oid": blob, **kind}
        if not found and folder:
            return self._send(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        end = int(query.get("cursor", ["0"])[0]) + self.server.page_size
        link = f"http://{self.headers['host']}{path}?recursive={query.get('recursive', ['false'])[0]}&cursor={end}"
        items = [{"path": name, **item} for name, item in found.items()][end - self.server.page_size : end]
        self._json(items, {"Link": f'<{link}>; rel="next"'} if end < len(found) else {})

    def _commit(self, repo: str, body: bytes) -> None:
        for line in map(json.loads, body.splitlines()):
            path = self.server.root / repo / line["value"].get("path", "").replace("..", "")
            if line["key"] == "file":
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(base64.b64decode(line["value"]["content"]))
            elif line["key"] == "deletedFile":
                path.unlink()
        commit = self.server.commit(repo, "main")
        self._json({"commitOid": commit, "commitUrl": f"http://{self.headers['host']}/datasets/{repo}/commit/{commit}"})

    def _file(self, path: Path, spelled: str) -> None:
        if path.is_dir() and self.server.index_pages:
            if not spelled.endswith("/"):
                return self._send(301, b"", {"Location": f"{spelled}/"})
            links = (f'<a href="{quote(inner.name)}{"/" * inner.is_dir()}">.</a>' for inner in path.iterdir())
            return self._send(200, "".join(links).encode(), {"Content-Type": "text/html"})
        if not path.is_file():
            return self._send(404, b"", {})
        start, end, size = 0, path.stat().st_size, path.stat().st_size
        headers = {"Last-Modified": self.date_time_string(int(path.stat().st_mtime))}
        headers |= {"ETag": f'"{_version(path)}"'} if self.server.etags else {}
        if match := self.server.ranges and re.fullmatch(r"bytes=([0-9]+)-([0-9]*)", self.headers.get("range", "")):
            start, end = int(match[1]), min(size, int(match[2] or size) + 1)
            if start >= size:
                return self._send(416, b"", {})
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        with open(path, "rb") as file, contextlib.suppress(ConnectionError):
            self._send(206 if match else 200, b"", {**headers, "Content-Length": end - start})
            if self.command != "HEAD" and end > start:
                self.connection.sendfile(file, start, end - start)

    def _json(self, content: Any, headers: dict[str, str] | None = None) -> None:
        self._send(200, json.dumps(content).encode(), {"Content-Type": "application/json", **(headers or {})})

    def _send(self, status: int, body: bytes, headers: dict[str, Any]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
