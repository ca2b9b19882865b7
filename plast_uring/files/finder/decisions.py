"""Telling the user what the finder has decided."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ...errors import printable

_NAMED_FILES = 3


def warn(message: str) -> None:
    warnings.warn(printable(message), RuntimeWarning, stacklevel=2)


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED_FILES:,} more" if len(names) > _NAMED_FILES else ""
    return ", ".join(names[:_NAMED_FILES]) + more


@dataclass
class PassedOver:
    """The files of a folder or glob that were skipped, as they are not data."""

    expected: list[str] = field(default_factory=list)  # such as a README or an index; these get no warning
    by_reason: dict[str, list[str]] = field(default_factory=dict)  # those that someone could take for data

    def add(self, path: str, reason: str | None = None) -> None:
        (self.by_reason.setdefault(reason, []) if reason else self.expected).append(str(path))

    def in_order(self) -> list[str]:
        """All skipped files. The surprising ones come first, as a summary shows only a few."""
        return list(dict.fromkeys(path for files in (*self.by_reason.values(), self.expected) for path in files))

    def without(self, files: Sequence[str], unwanted: Collection[str], reason: str | None = None) -> list[str]:
        """The other files. The unwanted ones are noted."""
        if not (unwanted := set(unwanted)):
            return list(files)
        for path in filter(unwanted.__contains__, files):
            self.add(path, reason)
        return [path for path in files if path not in unwanted]

    def warn(self) -> None:
        """Report the surprising ones in a warning, for a caller that shows no summary."""
        if self.by_reason:
            kinds = "; ".join(f"{some_of(files)} ({reason})" for reason, files in self.by_reason.items())
            warn(f"skipped {kinds}. To choose the files yourself, pass their paths in a list.")
