"""Files that repeat another's data: temporary files, backups, and decompressed or converted copies."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence

from ...errors import ArgumentError, MissingError
from .. import parallel, paths
from ..file import File
from . import names
from .decisions import PassedOver, warn

# These patterns are for shapes, in which every digit is a zero.
_UNFINISHED = re.compile(r"(\.(part|partial|incomplete|crdownload|download|filepart|aria[02])|_?\.gstmp)$")
_LEFTOVER = re.compile(
    r"/(_temporary|_spark_metadata|__MACOSX|__pycache__|[^/]*\.(incomplete|tmp))/"
    r"|/(_(started|committed)_[^/]*|tmp[0a-z_]{8}|cache-[0a-f]{16}[^/]*\.arrow|~\$[^/]*)$"
    r"|(\.(tmp|temp|lock|bak|orig|old|swp)|~)$|\.(tmp|temp)\.[^/]*$"
)
_COPY_MARK = re.compile(
    r"[ _.-]+(copy|backup|bak|old)( ?[0-9]+)?(?=[./])| ?\((copy|[0-9]+)\)(?=[./])|/(backups?|bak|old)(?=/)|\.[0-9]$",
    re.IGNORECASE,
)
_FIRST_PART = re.compile("[-._]0+-of-[0-9].*")
_END_BYTES = 64 * 1024
_COMPARED_DOCUMENTS = 200
_COMPARED_PAIRS = 16
_REMEDY = "Delete one, or name the files that you want with a glob or a list."


def without_leftovers(files: Sequence[str], passed_over: PassedOver) -> list[str]:
    """Drop temporary files and backup copies. If there is nothing but temporary files, those are the data."""
    groups = names.by_shape(files)
    unfinished = [path for shape, group in groups.items() if _UNFINISHED.search(shape) for path in group]
    left = [path for shape, group in groups.items() if is_leftover(shape) for path in group]
    if len(left) == len(files):
        return list(files)
    refuse_unfinished(unfinished, files)
    files = passed_over.without(files, left, "a temporary file")
    marked = [path for shape, group in groups.items() if _COPY_MARK.search(shape) for path in group]
    return passed_over.without(files, _duplicates(marked, files), "a copy") if marked else files


def is_leftover(path: str) -> bool:
    shape = paths.without_digits(path)
    return bool(_LEFTOVER.search(shape) or _UNFINISHED.search(shape))


def refuse_unfinished(others: Iterable[str], files: Sequence[str], suffixes: tuple[str, ...] = ("",)) -> None:
    """Raise for a partial download whose result is not among `files`. For aria2, the result itself is partial."""
    begun = {path: _UNFINISHED.sub("", path) for path in others if _UNFINISHED.search(path)}
    present = set(files) if begun else set()
    for path, goal in begun.items():
        if goal.endswith(suffixes) and (goal not in present or path.endswith(".aria2")):
            raise MissingError(
                f"{path} shows that the download of {goal} has not finished. Finish it, or name the files that you "
                "want in a list."
            )


def _duplicates(marked: Sequence[str], files: Sequence[str]) -> list[str]:
    """The files with names such as `a (1).jsonl` that equal their original. Warns if one differs."""
    present, shared = {path: path for path in files}, len(paths.common_folder(files))
    named = ((path, present.get(path[:shared] + _COPY_MARK.sub("", path[shared:]))) for path in marked)
    pairs = {path: original for path, original in named if original and original != path and path in present}
    same = {path for path, original in pairs.items() if _ends([path]) == _ends([original])}
    for path in [path for path in pairs if path not in same][:1]:
        warn(f"{path} is named like a copy of {pairs[path]}, but differs from it, so both are read. {_REMEDY}")
    return list(same)


def _ends(parts: Sequence[str], length: int = _END_BYTES) -> tuple[int, bytes, bytes]:
    """The size of the files when joined, and their first and last bytes."""
    files = [File.at(path) for path in parts]
    first, last = files[0], files[-1]
    return sum(file.size for file in files), first.read(0, length), last.read(max(0, last.size - length))


def is_merged(whole: str, parts: Sequence[str]) -> bool:
    """Whether `whole` is the parts joined together. Warns if it might be, but the sizes or ends do not match."""
    size, sizes = File.at(whole).size, [File.at(path).size for path in parts]
    length = min(_END_BYTES, sizes[0], sizes[-1])
    if size == sum(sizes) and _ends([whole], length) == _ends(parts, length):
        return True
    if len(parts) > 1 and size > max(sizes):
        warn(
            f"{whole} may be a merged copy of {parts[0]} and the other parts. All are read, so documents may come "
            f"twice. {_REMEDY}"
        )
    return False


def without_packed_twins(files: Sequence[str], head: Callable[[str], bytes], passed_over: PassedOver) -> list[str]:
    """Of `a.jsonl` and `a.jsonl.gz`, keep the second: only there would we notice a truncated file."""
    forms: dict[str, list[str]] = {}
    for path in files:
        forms.setdefault(names.COMPRESSED_SUFFIX.sub("", path), []).append(path)
    twins = [sorted(group, reverse=True) for group in forms.values() if len(group) > 1]
    heads = parallel.in_order(lambda group: set(map(head, group)), twins, paths.any_remote(files))
    for group, different in zip(twins, heads, strict=True):
        if len(different) > 1:
            raise ArgumentError(
                f"{group[1]} and {group[0]} are named like two copies of one file, but their texts differ. {_REMEDY}"
            )
    return passed_over.without(files, [path for group in twins for path in group[1:]], "a copy of a compressed file")


def without_conversions(
    files: Sequence[str], documents: Callable[[str, int], list[str]], passed_over: PassedOver
) -> list[str]:
    """Handle pairs such as `a.jsonl` and `a.parquet`. Their first documents show whether one is a copy."""
    forms: dict[str, dict[str, str]] = {}
    for path in files:
        stem, suffix = names.stem_and_suffix(path)
        forms.setdefault(_FIRST_PART.sub("", stem) if "-of-" in stem else stem, {}).setdefault(suffix, path)
    pairs = [pair for group in forms.values() for pair in itertools.pairwise(group.values())]
    same = []
    for one, other in pairs[:_COMPARED_PAIRS]:
        first, second = documents(one, _COMPARED_DOCUMENTS), documents(other, _COMPARED_DOCUMENTS)
        if 2 * len(set(first) & set(second)) <= min(len(set(first)), len(set(second))):
            continue
        if first != second or len(first) == _COMPARED_DOCUMENTS or len(pairs) > _COMPARED_PAIRS:
            raise ArgumentError(f"{one} and {other} begin with the same documents, in two formats. {_REMEDY}")
        same.append(other)
    return passed_over.without(files, same, "a copy in another format")
