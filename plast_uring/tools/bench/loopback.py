"""What the servers of the benchmarks and tests have in common."""

import socketserver
import threading
from typing import Any, Self


class Loopback(socketserver.ThreadingTCPServer):
    """Listens on a free port, and serves for the length of a `with`."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, handler: type[socketserver.BaseRequestHandler]) -> None:
        super().__init__(("127.0.0.1", 0), handler)
        self.server_port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.shutdown()
        self.server_close()
