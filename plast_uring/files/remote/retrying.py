"""Trying a request again. Messages hold our own words only, since a library's may quote a signed URL."""

import contextvars
import email.utils
import random
import re
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from http import HTTPStatus
from typing import TypeVar

from ...errors import AccessError, DataError, MissingError, StorageError, printable

T = TypeVar("T")
_FIRST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 30.0
_LONGEST_WISH_S = 600.0
_OUTAGE_S = 16 * 60.0  # for so long fetch_retries="auto" goes on, which outlasts a quarter of an hour
_FEW_RETRIES = 10  # and so often where waiting is unlikely to be what the user wants
_QUIET_S = 10.0  # a shorter wait gets no warning
_WARN_EVERY_S = 60.0
_JITTER = random.SystemRandom()  # leaves the user's generator alone, and differs between forked ranks

cancelled: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("cancelled", default=None)
has_fallback = contextvars.ContextVar("has_fallback", default=False)  # so a server that is gone is not waited for
_warned_at = float("-inf")  # many threads wait at once, and one warning speaks for all


class Failure(Exception):
    """One request has failed. `status` is the HTTP status, or 0 if no complete reply came."""

    def __init__(self, reason: str, status: int = 0, wait_s: float = 0.0, headers: Mapping[str, str] = {}) -> None:
        super().__init__(reason)
        self.status = status
        self.wait_s = wait_s
        self.headers = headers

    @property
    def may_pass(self) -> bool:
        return self.status in (0, 408, 425, 429) or (self.status >= 500 and self.status != 501)


class UnreachableError(StorageError, ConnectionError):
    """A server has failed at every try."""


class ChangedError(DataError):
    """A file is no longer the one that was opened."""


def changed(url: str) -> ChangedError:
    return ChangedError(
        f"cannot read {url}: it was replaced after the dataset was opened, so old and new data would be mixed. "
        "Restore it, or open the dataset again for the new data."
    )


def refusal(status: int, headers: Mapping[str, str], detail: str = "") -> Failure:
    phrase = next((known.phrase for known in HTTPStatus if known == status), "")
    wish = headers.get("retry-after", "").strip()
    if status == 429 and not wish and (reset := re.search(r";\s*t=([0-9]+)", headers.get("ratelimit", ""))):
        wish = reset[1]  # the Hub's way to say it
    wait_s = float(wish) if wish.replace(".", "", 1).isdecimal() else timestamp(wish) - time.time()
    reason = f"the server answered {status} {detail or phrase}".strip()
    if message := headers.get("x-error-message"):  # the Hub's explanation, such as a full quota
        reason += ', and says "{}"'.format(re.sub(r"\?\S+", "", message)[:500])
    return Failure(reason, status, max(0.0, wait_s), headers)


def timestamp(date: str | None) -> float:
    """An HTTP date as Unix time, or 0 if it cannot be parsed."""
    parsed = email.utils.parsedate_tz(date or "")
    return float(email.utils.mktime_tz(parsed)) if parsed else 0.0


def attempt(action: str, retries: int | str, request: Callable[[], T], is_known: bool = True) -> T:
    """`action` completes "cannot ...", and names the URL. A server that is not known may just be a mistyped address."""
    tries, began = 0, time.monotonic()
    while True:
        try:
            return request()
        except Failure as error:
            failure = Failure(str(error), error.status, error.wait_s, error.headers)  # without the chain of causes
        if not failure.may_pass:
            raise _explained(action, failure)
        tries, waited_s, most = tries + 1, time.monotonic() - began, _most_retries(retries, failure, is_known)
        if waited_s >= _OUTAGE_S if most is None else tries > most:
            raise UnreachableError(
                f"cannot {action}: {failure}, at the last of {tries} tries in {waited_s:.0f} s. Check the address and "
                "the network, or raise fetch_retries and fetch_timeout."
            )
        pause_s = min(_FIRST_PAUSE_S * 2.0 ** min(tries - 1, 16), _LONGEST_PAUSE_S) * _JITTER.uniform(0.5, 1)
        pause_s += min(failure.wait_s, _LONGEST_WISH_S)
        if waited_s + pause_s >= _QUIET_S:
            rest = f"for up to {_OUTAGE_S - waited_s:.0f} s" if most is None else f"up to {most + 1 - tries} times"
            _warn(f"waiting to {action}: {failure}, after {waited_s:.0f} s. Trying again {rest} more (fetch_retries).")
        _pause(pause_s)


def _most_retries(retries: int | str, failure: Failure, is_known: bool) -> int | None:
    """None where the time decides."""
    most = retries if isinstance(retries, int) else _FEW_RETRIES
    if has_fallback.get():
        return most if failure.status else min(1, most)
    return None if retries == "auto" and (is_known or failure.status) else most


def _pause(seconds: float) -> None:
    if (cancelled.get() or threading.Event()).wait(seconds):
        raise CancelledError


def _warn(message: str) -> None:
    global _warned_at
    if (now := time.monotonic()) - _warned_at >= _WARN_EVERY_S:
        _warned_at = now
        warnings.warn(printable(message), RuntimeWarning, stacklevel=2)


def _explained(action: str, failure: Failure) -> StorageError:
    kind, checks = StorageError, "the URL and storage_options"
    if failure.status in (404, 410):
        kind, checks = MissingError, "the URL, or restore the file"
    elif failure.status in (401, 403):
        kind, checks = AccessError, "the URL, the credentials and storage_options"
    advice = "If that does not explain it, check" if failure.headers.get("x-error-message") else "Check"
    return kind(f"cannot {action}: {failure}. {advice} {checks}.")
