"""HTTP requests, for the web, the Hub and S3's signed links."""

import contextlib
import contextvars
import functools
import ipaddress
import logging
import os
import re
import ssl
import threading
import urllib.request
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import urllib3

from ...config import Config
from . import pacing
from .retrying import Failure, refusal, timestamp
from .store import PROGRESS_BYTES, Entry, Range, RangeIgnored, Store, nonce

UNTRUSTED = 495  # our status for a certificate that is not accepted
_MAX_REDIRECTS = 8
_COARSE_S = 2  # a time of modification may hide a second change for so long
_SMALL_BYTES = 2**16
_ours = contextvars.ContextVar("ours", default=False)
# Replies that are being read. If a reader is dropped in a cycle, the collector must not take its socket before it.
_unreleased: set[Any] = set()

for _name in ("urllib3.connectionpool", "urllib3.connection"):  # they log each URL with its signature
    logging.getLogger(_name).addFilter(lambda record: not _ours.get())


class Client:
    """Belongs to one process."""

    def __init__(self, config: Config) -> None:
        self._options: dict[str, Any] = {
            "maxsize": 2 * config.fetch_concurrency,
            "timeout": config.fetch_timeout,
            "retries": False,
        }
        self._pools: dict[str, tuple[urllib3.PoolManager, Any]] = {}
        self._connecting = threading.Lock()
        weakref.finalize(self, _close, self._pools)

    @contextlib.contextmanager
    def get(
        self,
        url: str,
        headers: Mapping[str, str],
        private: Mapping[str, str],
        method: str = "GET",
        follows: Callable[[str], bool] = lambda url: True,
    ) -> Iterator[tuple[Any, str]]:
        """A reply that is no error, and the URL that gave it, or the redirect that `follows` has turned down.

        `private` headers follow no redirect to another host.
        """
        reply = None
        try:
            for _ in range(_MAX_REDIRECTS):
                reply = self._send(method, url, {"Accept-Encoding": "identity", **private, **headers})
                _unreleased.add(reply)
                if not (location := reply.get_redirect_location()):
                    break
                url, before = urljoin(url, location), url
                if not follows(url):
                    break
                _release(reply)
                private = private if origin_of(url) == origin_of(before) else {}
            assert reply is not None
            if reply.status >= 300 and (not location or follows(url)):
                raise refusal(reply.status, reply.headers, re.sub(r"\W", "", reply.headers.get("x-error-code", "")))
            yield reply, url
        except urllib3.exceptions.HTTPError as error:
            raise _failure(error) from None
        finally:
            if reply is not None:
                _release(reply)

    def read(self, url: str, private: Mapping[str, str], wanted: Range) -> tuple[Iterator[bytes], Entry, str]:
        """The parts of a range as they arrive, what the reply says of the file, and who replied."""
        parts = self._read(url, private, *wanted)
        seen, final = next(parts)
        return parts, seen, final

    def _read(
        self, url: str, private: Mapping[str, str], start: int, stop: int, part_bytes: int, skip: bool
    ) -> Iterator[Any]:
        with self.get(url, {"Range": f"bytes={start}-{stop - 1}"}, private) as (reply, final):
            seen, at = entry_of(reply), start if reply.status == 206 else 0
            if reply.status != 206 and stop - start < seen.size and not skip:
                raise RangeIgnored
            yield seen, final
            if reply.status == 206 and not reply.headers["content-range"].startswith(f"bytes {start}-{stop - 1}/"):
                raise Failure("the server sent another range")
            enough = min(stop, max(at, start) + PROGRESS_BYTES)  # from here on, a part that is cut short counts
            while at < stop:
                length = min(part_bytes, (start if at < start else stop) - at)
                if not (part := reply.read(length)) or (len(part) < length and at + len(part) < enough):
                    raise Failure("the reply was cut off")
                if (at := at + len(part)) > start:
                    yield part

    def _send(self, method: str, url: str, headers: Mapping[str, str]) -> Any:
        origin = origin_of(url)
        if origin not in self._pools:
            with self._connecting:
                if origin not in self._pools:
                    manager = self._manager(origin)
                    manager.pool_classes_by_scheme = pacing.POOLS
                    self._pools[origin] = manager, manager.connection_from_url(origin)
        manager, pool = self._pools[origin]
        token = _ours.set(True)
        try:
            sender, target = (manager, url) if manager.proxy else (pool, url[len(origin) :] or "/")
            return sender.urlopen(
                method, target, headers=headers, redirect=False, preload_content=False, decode_content=False
            )
        finally:
            _ours.reset(token)

    def _manager(self, origin: str) -> urllib3.PoolManager:
        scheme = urlsplit(origin).scheme
        options: dict[str, Any] = self._options | ({"ssl_context": self._tls} if scheme == "https" else {})
        proxies = urllib.request.getproxies()
        if not (proxy := proxies.get(scheme) or proxies.get("all")) or _is_exempt(origin, proxies.get("no", "")):
            return urllib3.PoolManager(**options)
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        login = urllib3.util.parse_url(proxy).auth
        headers = urllib3.make_headers(proxy_basic_auth=login and unquote(login))
        return urllib3.ProxyManager(proxy, proxy_headers=headers, **options)

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        """One for all connections, since loading the authorities takes as long as many requests."""
        context = urllib3.util.create_urllib3_context()
        name = next((name for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE") if os.environ.get(name)), None)
        try:
            if name is None:
                context.load_default_certs()
            elif os.path.isdir(os.environ[name]):
                context.load_verify_locations(capath=os.environ[name])
            else:
                context.load_verify_locations(os.environ[name])
        except OSError:
            raise Failure(f"{name} does not name a file or folder of certificates", UNTRUSTED) from None
        return context


def client_of(store: Store) -> Client:
    return store.own("client", lambda: Client(store.config))


def origin_of(url: str) -> str:
    match = re.match(r"[^/]*//[^/?#]*", url)
    return match[0] if match else url


def _is_exempt(origin: str, no_proxy: str) -> bool:
    """urllib knows the names in `no_proxy`, and not its networks, such as 10.0.0.0/8."""
    parts = urlsplit(origin)
    for entry in no_proxy.split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(parts.hostname or "") in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return bool(urllib.request.proxy_bypass(parts.netloc))


def entry_of(reply: Any) -> Entry:
    headers = reply.headers
    size = headers.get("content-range", "").rpartition("/")[2] if reply.status == 206 else headers.get("content-length")
    if not (size or "").isdecimal():
        raise Failure("the server does not tell the file's size, so it cannot be read in parts", 411)
    modified_s, tag = _timestamp(headers.get("last-modified")), headers.get("etag", "").removeprefix("W/").strip('"')
    if tag:
        return Entry(int(size), tag, modified_s)
    settled = modified_s and modified_s + _COARSE_S <= _timestamp(headers.get("date"))
    return Entry(int(size), headers.get("last-modified", ""), modified_s, "" if settled else nonce())


_timestamp = functools.lru_cache(256)(timestamp)


def _release(reply: Any) -> None:
    _unreleased.discard(reply)
    if reply.length_remaining is not None and reply.length_remaining <= _SMALL_BYTES:
        reply.drain_conn()
    else:
        reply.close()
    reply.release_conn()


def _close(pools: dict[str, tuple[urllib3.PoolManager, Any]]) -> None:
    for _, pool in pools.values():
        pool.close()


def _failure(error: Exception) -> Failure:
    errors = urllib3.exceptions
    if isinstance(error, errors.LocationValueError):
        return Failure("the address is not valid", 400)
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args):
        return Failure(
            "its certificate is not trusted (set SSL_CERT_FILE to a file of certificate authorities)", UNTRUSTED
        )
    if isinstance(error, errors.NewConnectionError):
        return Failure(f"no connection was made ({getattr(error.__cause__, 'strerror', None) or 'refused'})")
    return Failure("it timed out" if isinstance(error, errors.TimeoutError) else "the connection broke")
