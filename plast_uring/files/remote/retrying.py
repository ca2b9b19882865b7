"""Trying a request again. Messages hold our own words only, since a library's may quote a signed URL."""

import contextvars
import email.utils
import random
import re
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from http import HTTPStatus
from typing import TypeVar

from ...errors import AccessError, DataError, MissingError, StorageError

T = TypeVar("T")
_FIRST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 30.0
_LONGEST_WISH_S = 600.0
_JITTER = random.SystemRandom()  # leaves the user's generator alone, and differs between forked ranks

cancelled: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("cancelled", default=None)
has_fallback = contextvars.ContextVar("has_fallback", default=False)  # so a server that is gone is not waited for


class Failure(Exception):
    """Of one request. `status` is HTTP's, or 0 where no whole reply came."""

    def __init__(self, reason: str, status: int = 0, wait_s: float = 0.0) -> None:
        super().__init__(reason)
        self.status = status
        self.wait_s = wait_s

    @property
    def may_pass(self) -> bool:
        return self.status in (0, 408, 425, 429) or (self.status >= 500 and self.status != 501)


class UnreachableError(StorageError, ConnectionError):
    """A server has failed at every try."""


class ChangedError(DataError):
    """A file is no longer the one that was opened."""


def changed(url: str) -> ChangedError:
    return ChangedError(
        f"cannot read {url}: it was replaced after the dataset was opened, and the two must not be blended. "
        "Restore it, or open the dataset again for the new data."
    )


def refusal(status: int, headers: Mapping[str, str], detail: str = "") -> Failure:
    phrase = next((known.phrase for known in HTTPStatus if known == status), "")
    wish = headers.get("retry-after", "").strip()
    if status == 429 and not wish and (reset := re.search(r";\s*t=([0-9]+)", headers.get("ratelimit", ""))):
        wish = reset[1]  # the Hub's way to say it
    wait_s = float(wish) if wish.replace(".", "", 1).isdecimal() else timestamp(wish) - time.time()
    return Failure(f"the server answered {status} {detail or phrase}".strip(), status, max(0.0, wait_s))


def timestamp(date: str | None) -> float:
    """Of an HTTP date, or 0."""
    parsed = email.utils.parsedate_tz(date or "")
    return float(email.utils.mktime_tz(parsed)) if parsed else 0.0


def attempt(action: str, retries: int, request: Callable[[], T]) -> T:
    """`action` completes "cannot ...", and names the URL."""
    tries = 0
    while True:
        try:
            return request()
        except Failure as error:
            failure = Failure(str(error), error.status, error.wait_s)  # without the chain of causes
        if not failure.may_pass:
            raise _explained(action, failure)
        if (tries := tries + 1) > (min(1, retries) if has_fallback.get() and not failure.status else retries):
            raise UnreachableError(
                f"cannot {action}: {failure}, at the last of {tries} tries. Check the address and the network, or "
                "raise fetch_retries and fetch_timeout."
            )
        pause_s = min(_FIRST_PAUSE_S * 2.0 ** min(tries - 1, 16), _LONGEST_PAUSE_S) * _JITTER.uniform(0.5, 1)
        if (cancelled.get() or threading.Event()).wait(min(failure.wait_s, _LONGEST_WISH_S) + pause_s):
            raise CancelledError


def _explained(action: str, failure: Failure) -> StorageError:
    if failure.status in (404, 410):
        return MissingError(f"cannot {action}: {failure}. Check the URL, or restore the file.")
    if failure.status in (401, 403):
        return AccessError(f"cannot {action}: {failure}. Check the URL, the credentials and storage_options.")
    return StorageError(f"cannot {action}: {failure}. Check the URL and storage_options.")
