"""Fixtures for remote data. Every server is on loopback, behind a proxy that counts requests and can fail them."""

import contextlib
import functools
import os
import shutil
import uuid

import pytest
from helpers import needs

from plast_uring.tools.bench import s3_server
from plast_uring.tools.bench.proxy import Proxy
from plast_uring.tools.bench.web_server import WebServer

NOWHERE = "http://127.0.0.1:1"
S3_PAGE = 30  # files in a page of a listing
os.environ.update(s3_server.ENVIRONMENT, AWS_ENDPOINT_URL=NOWHERE)


class Site:
    """A remote folder at `url`, which `options` reach through `proxy`."""

    def __init__(self, kind, url, options, proxy, server=None, folder=None, fs=None):
        self.kind, self.url, self.options, self.proxy = kind, url, options, proxy
        self.server, self.folder, self.fs = server, folder, fs

    def put(self, path, name="data"):
        """Copy a file or a folder there, past the proxy. Returns its URL."""
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file():
                inner = os.path.normpath(f"{name}/{file.relative_to(path)}")
                if self.fs:
                    self.fs.pipe_file(f"{self.url}/{inner}", file.read_bytes())
                else:
                    (self.folder / inner).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, self.folder / inner)
        return f"{self.url}/{name}"

    def remove(self, name):
        self.fs.rm_file(f"{self.url}/{name}") if self.fs else (self.folder / name).unlink()

    def contents(self, name):
        if self.fs:
            return {path.rpartition("/")[2]: self.fs.cat_file(path) for path in self.fs.find(f"{self.url}/{name}")}
        return {path.name: path.read_bytes() for path in (self.folder / name).glob("*")}


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    needs("s3fs"), needs("moto")
    import botocore.session

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", str(S3_PAGE))
        # Each opening would parse the description of S3 again.
        patch.setattr(botocore.session, "create_loader", functools.cache(botocore.session.create_loader))
        with s3_server.running("moto", tmp_path_factory.mktemp("s3")) as port:
            yield port


@pytest.fixture
def site(request, tmp_path_factory, monkeypatch):
    """Parametrize it with `on`. Its test has a cache of its own."""
    kind, root, name = getattr(request, "param", "http"), tmp_path_factory.mktemp("site"), uuid.uuid4().hex
    monkeypatch.setenv("PLAST_URING_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    with contextlib.ExitStack() as stack:
        if kind == "memory":
            yield Site(kind, f"memory://{name}", None, None, fs=needs("fsspec").filesystem("memory"))
        elif kind == "s3":
            port = request.getfixturevalue("s3_port")
            proxy, fs = stack.enter_context(Proxy(port)), s3_server.filesystem(f"http://127.0.0.1:{port}")
            yield Site(kind, f"s3://{s3_server.BUCKET}/{name}", s3_server.options(proxy.url), proxy, fs=fs)
        else:
            server = stack.enter_context(WebServer(root))
            proxy = stack.enter_context(Proxy(server.server_port))
            (folder := root / "owner" / "name").mkdir(parents=True)
            if kind == "hub":
                yield Site(kind, "hf://datasets/owner/name", {"endpoint": proxy.url}, proxy, server, folder)
            else:
                yield Site(kind, f"{proxy.url}/owner/name", None, proxy, server, folder)


def on(*kinds):
    """Run a test against "s3", "hub", "http" or "memory"; by default against the first three."""
    return pytest.mark.parametrize("site", kinds or ("s3", "hub", "http"), indirect=True)
