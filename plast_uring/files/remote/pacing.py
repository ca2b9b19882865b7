"""Connections on which a server that sends a trickle times out like a silent one.

A socket's timeout starts again at every byte, so by itself it would wait for ever.
"""

import http.client
import io
import socket
import time
from typing import Any

import urllib3

from .store import PROGRESS_BYTES


class _Paced(io.RawIOBase):
    """Only time that is spent waiting for the server counts."""

    def __init__(self, stream: Any, timeout_s: float) -> None:
        self._stream = stream
        self._timeout_s = timeout_s
        self._waited_s, self._received = 0.0, 0

    def readable(self) -> bool:
        return True

    def readinto(self, out: Any) -> int:
        if self._waited_s > self._timeout_s:
            raise TimeoutError
        began = time.monotonic()
        count: int = self._stream.readinto(out)
        self._waited_s += time.monotonic() - began
        self._received += count
        if self._received >= PROGRESS_BYTES:
            self._waited_s, self._received = 0.0, 0
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()


class _Response(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_Paced(self.fp.detach(), sock.gettimeout() or float("inf")))


class _HttpPool(urllib3.HTTPConnectionPool):
    class ConnectionCls(urllib3.connection.HTTPConnection):
        response_class = _Response


class _HttpsPool(urllib3.HTTPSConnectionPool):
    class ConnectionCls(urllib3.connection.HTTPSConnection):
        response_class = _Response


POOLS: Any = {"http": _HttpPool, "https": _HttpsPool}
