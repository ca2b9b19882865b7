"""A proxy on loopback that counts requests, delays them, and makes some of them fail."""

import contextlib
import io
import re
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from .loopback import Loopback

_LISTING = re.compile(r"[?&]list-type=|^/api/|/(\?.*)?$")
_LENGTH = re.compile(rb"\r\ncontent-length: *([0-9]+)", re.IGNORECASE)
_CLOSES = re.compile(rb"^HTTP/1\.0|\r\nconnection: *close", re.IGNORECASE)
_SIGNED_FOR = re.compile(rb"(?:/|%2F)([a-z0-9-]+)(?:/|%2F)s3(?:/|%2F)aws4_request")
_BUFFER_BYTES = 2**18


@dataclass
class Request:
    method: str
    target: str
    head: str
    at: float  # on the monotonic clock
    bytes: int = 0  # of the reply's body

    @property
    def is_listing(self) -> bool:
        return bool(_LISTING.search(self.target))


class Proxy(Loopback):
    """`fault` may give a status (429 has `Retry-After`), "drop", "hang", "trickle", or "whole" to ignore a range.

    After `cut_bytes` of a reply's body, or else half of it, "cut" hangs up and "stall" falls silent.
    """

    cut_bytes: int | None = None
    region: str | None = None  # if set, it answers as S3 does to a request that is signed for another

    def __init__(self, upstream_port: int, delay_s: float = 0.0) -> None:
        super().__init__(_Handler)
        self.upstream_port = upstream_port
        self.delay_s = delay_s
        self.requests: list[Request] = []
        self.fault: Callable[[Request], int | str | None] = lambda request: None
        self.retry_after = "1"
        self.lock = threading.Lock()

    def take(self) -> list[Request]:
        """The requests since the last call."""
        with self.lock:
            taken, self.requests = self.requests, []
        return taken


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    server: Proxy

    def handle(self) -> None:
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.server.upstream_port)) as out:
            out.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            with out.makefile("rb") as replies:
                while (head := _head(self.rfile)) and self._serve(head, out, replies):
                    pass

    def _serve(self, head: bytes, upstream: socket.socket, replies: io.BufferedReader) -> bool:
        """Returns whether the connection goes on."""
        method, target, _ = head.decode("latin-1").split(" ", 2)
        request = Request(method, target, head.decode("latin-1"), time.monotonic())
        with self.server.lock:
            self.server.requests.append(request)
            fault = self.server.fault(request)
        head, expects = re.subn(rb"(?i)\r\nexpect: *100-continue", b"", head)
        if expects:
            self.connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = self.rfile.read(int(length[1])) if (length := _LENGTH.search(head)) else b""
        time.sleep(self.server.delay_s)
        if fault == "hang":
            self.rfile.read()
        if fault in ("drop", "hang"):
            return False
        if self.server.region and (signed := _SIGNED_FOR.search(head)) and signed[1].decode() != self.server.region:
            status, region = 400 if "X-Amz-Signature" in target else 301, f"x-amz-bucket-region: {self.server.region}"
            self.connection.sendall(f"HTTP/1.1 {status} Elsewhere\r\n{region}\r\nContent-Length: 0\r\n\r\n".encode())
            return True
        if isinstance(fault, int):
            wish = f"Retry-After: {self.server.retry_after}\r\n" * (fault == 429)
            self.connection.sendall(f"HTTP/1.1 {fault} Fault\r\n{wish}Content-Length: 0\r\n\r\n".encode())
            return True
        upstream.sendall((re.sub(rb"(?i)\r\nrange:[^\r]*", b"", head) if fault == "whole" else head) + body)
        if not (head := _head(replies)):
            return False
        self.connection.sendall(head)
        if method == "HEAD" or head[9:12] in (b"204", b"304"):
            pass
        elif (length := _LENGTH.search(head)) and fault == "trickle":
            for _ in range(int(length[1])):
                self._copy(replies, 1, request)
                time.sleep(0.01)
        elif length and fault in ("cut", "stall"):
            self._copy(replies, min(int(length[1]), self.server.cut_bytes or int(length[1]) // 2), request)
            if fault == "stall" and request.bytes < int(length[1]):
                self.rfile.read()
        elif length:
            self._copy(replies, int(length[1]), request)
        elif b"chunked" in head.lower():
            size = 1
            while size:
                self.connection.sendall(line := replies.readline())
                self._copy(replies, (size := int(line, 16)) + 2, request)
        else:
            self._copy(replies, 2**62, request)
        return fault != "cut" and not _CLOSES.search(head)

    def _copy(self, replies: io.BufferedReader, size: int, request: Request) -> None:
        while size and (count := replies.readinto(self._buffer[:size])):
            request.bytes += count
            self.connection.sendall(self._buffer[:count])
            size -= count


def _head(stream: io.BufferedIOBase) -> bytes:
    lines = [stream.readline()]
    while lines[-1].strip():
        lines.append(stream.readline())
    return b"".join(lines)
