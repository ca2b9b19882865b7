"""Which files of a request are its shards, and in what order."""

import collections
import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ..errors import ArgumentError, DataError, MissingError, PlastError
from ..files import access, paths
from .layout import Request

T = TypeVar("T")
Parser = Callable[[str, Any], list[tuple[list[str], Callable[[], T]]]]
_SPLITS = {
    word + ending: split
    for split, words in {
        "train": ("train", "training"),
        "val": ("val", "valid", "validation"),
        "test": ("test", "testing"),
        "dev": ("dev",),
        "eval": ("eval", "evaluation"),
        "holdout": ("holdout", "heldout"),
    }.items()
    for word in words
    for ending in ("", "set")
}
_NO_TOKENS = {"mask", "masks", "labels", "offsets", "lengths"}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NUMBERED = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\b")  # as on the Hub, where the stem is the split


def with_suffix(files: Sequence[str], suffixes: tuple[str, ...]) -> list[str]:
    return [path for path in files if path.endswith(suffixes) and os.path.basename(path)[0] != "."]


def candidates(request: Request, suffixes: tuple[str, ...], sidecars: tuple[str, ...] = ()) -> list[str]:
    """A folder's files with the suffixes, in natural order; or the files as the user named them."""
    if request.folder is not None:
        return paths.natural_order(request.with_suffix(suffixes))
    return [path for path in request.files if not path.endswith((*sidecars, "/plast_uring.index"))]


def shards(request: Request, suffixes: tuple[str, ...], sidecars: tuple[str, ...] = ()) -> list[str]:
    files = candidates(request, suffixes, sidecars)
    if not files:
        raise MissingError(f"{request.place} holds no {suffixes[0]} files. Check the path and the format.")
    files = one_split(files, request)
    if not request.by_name:
        _refuse_companions(files)
    if request.folder is not None:
        _check_complete(files)
    return files


def begins_with(request: Request, suffixes: tuple[str, ...], magics: tuple[bytes, ...]) -> bool:
    """Looks at the two ends of the list only, so that telling the format does not read each of 100,000 files."""
    files = request.with_suffix(suffixes) if request.folder else request.files
    ends = {min(files), max(files)} if files else ()
    return any(access.head(path, max(map(len, magics))).startswith(magics) for path in ends)


def is_named(request: Request, suffixes: tuple[str, ...], magics: tuple[bytes, ...]) -> bool:
    """For a format whose suffix is its own. A file that the user named may have any."""
    return bool(request.with_suffix(suffixes)) or (not request.folder and begins_with(request, (), magics))


def split_of(name: str) -> str | None:
    return next(iter(_splits_in(name)), None)


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _splits_in(name: str) -> tuple[str, ...]:
    return tuple(_SPLITS[word] for word in _words(name) if word in _SPLITS)


def _shapes(files: Sequence[str]) -> list[str]:
    """The names below the folder that all share, with zeros for digits. Most lists have only a few different ones."""
    shared = len(paths.common_folder(files))
    return paths.without_digits("\0".join([path[shared:] for path in files])).split("\0")


def splits_of(files: Sequence[str]) -> list[str | None]:
    """Each one's split, as "a+b" if it names two. Words that all share, as in test_run_train, count only alone."""
    shapes = _shapes(files)
    found = {shape: _splits_in(shape) for shape in set(shapes)}
    if len(kinds := set(found.values())) == 1:
        return [next(iter(kinds.pop()), None)] * len(files)
    first = len(os.path.commonprefix(list(kinds)))  # noqa: RUF071 - of tuples
    last = len(os.path.commonprefix([kind[first:][::-1] for kind in kinds]))  # noqa: RUF071
    labels = {
        shape: "+".join(dict.fromkeys(kind[first : len(kind) - last] or kind[:1])) or None
        for shape, kind in found.items()
    }
    return [labels[shape] for shape in shapes]


def one_split(files: Sequence[str], request: Request) -> list[str]:
    """Validation data that slips into training spoils every later measurement, so splits never merge unasked."""
    labels = splits = splits_of(files)
    if request.folder and all("-of-" in path for path in files):
        stems = [(match := _NUMBERED.match(os.path.basename(path))) and match[1] for path in files]
        labels = stems if len(set(stems)) > 1 and all(stems) else splits
    found = ", ".join(sorted(repr(label) for label in set(labels) if label)) or "none"
    if request.split is not None:
        own, wanted = (labels, request.split) if request.split in labels else (splits, _SPLITS.get(request.split, ""))
        for split in sorted(filter(None, set(own) - {wanted})):
            if wanted in split.split("+"):
                raise ArgumentError(
                    f"the name of {files[own.index(split)]} has more than one split in it. Name the files that you "
                    "want with a list or a glob."
                )
        if len({label for label, split in zip(labels, own, strict=True) if split == wanted}) != 1:
            raise ArgumentError(f"{request.place} has no split {request.split!r}. Its splits: {found}.")
        return [path for path, split in zip(files, own, strict=True) if split == wanted]
    if not request.by_name and len(set(labels)) > 1:
        raise ArgumentError(
            f"{request.folder or paths.common_folder(files)} holds files of different splits ({found}). "
            "Pass split=, or name the files in a list."
        )
    return list(files)


def no_split(request: Request) -> None:
    if request.split is not None:
        raise ArgumentError(f"{request.place} has no splits. Leave split out.")


def _refuse_companions(files: Sequence[str]) -> None:
    """Masks and offsets are arrays of integers too, and are often saved beside the tokens."""
    shapes = _shapes(files)
    marks = {shape: _NO_TOKENS.intersection(_words(shape.rpartition("/")[2])) for shape in set(shapes)}
    if len(set(map(frozenset, marks.values()))) > 1:
        path = next(path for path, shape in zip(files, shapes, strict=True) if marks[shape])
        raise ArgumentError(
            f"{path} is not named like a file of tokens. Leave it out with a glob, or name all files in a list."
        )


def _check_complete(files: Sequence[str]) -> None:
    numbers = collections.defaultdict(set)
    for match in filter(None, (_NUMBERED.match(path) for path in files if "-of-" in path)):
        numbers[match[1], int(match[3])].add(int(match[2]))
    for (stem, total), present in numbers.items():
        if len(present) < total:
            raise MissingError(
                f"only {len(present)} of the {total} files {stem}-*-of-{total:05d}* are there. Fetch the rest, or "
                "name those that you want with a list or a glob."
            )


@contextlib.contextmanager
def parsing(path: str) -> Iterator[None]:
    """Report JSON of the wrong shape as damage to its file."""
    try:
        yield
    except PlastError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise access.damaged(path, f"it lacks {error}" if isinstance(error, KeyError) else str(error)) from None


def count(entry: Any, key: str | int, high: int = 2**62) -> int:
    value = entry[key]
    if type(value) is not int or not 0 <= value <= high:
        raise ValueError(f"{key} is {value!r}, not a number from 0 to {high}")
    return value


def listed(request: Request, parse: Parser[T]) -> list[T]:
    """The shards that an `index.json` lists. `parse(folder, content)` gives each one's paths, and how to open it."""

    @functools.cache
    def openers(folder: str) -> tuple[list[Callable[[], T]], dict[str, Callable[[], T]]]:
        index = access.find(os.path.join(folder, "index.json"))
        return _parsed(index.path, tuple(index.stamp), parse)

    if request.folder is not None:
        no_split(request)
        return [opener() for opener in openers(request.folder)[0]]
    chosen: list[Callable[[], T]] = []
    for path in one_split(request.files, request):
        folder = os.path.dirname(path)
        if not access.exists(f"{folder}/index.json") and access.exists(f"{os.path.dirname(folder)}/index.json"):
            folder = os.path.dirname(folder)  # an index that was merged from those of several folders
        if (opener := openers(folder)[1].get(path)) is None:
            raise DataError(f"{path} is not listed in the index.json beside it. Name the dataset's folder.")
        if request.by_name or opener not in chosen[-1:]:  # a glob finds a shard both packed and unpacked
            chosen.append(opener)
    return [opener() for opener in chosen]


@functools.lru_cache(4)  # pretokenize asks for one shard at a time
def _parsed(index: str, stamp: Any, parse: Parser[T]) -> tuple[list[Callable[[], T]], dict[str, Callable[[], T]]]:
    with parsing(index):
        entries = parse(os.path.dirname(index), access.read_json(index))
        by_path = {path: opener for own, opener in entries for path in own}
        if len(by_path) < sum(len(own) for own, _ in entries):
            raise ValueError("a file is listed twice")
    if not entries:
        raise DataError(f"{index} lists no shards. Check the path, or write the dataset again.")
    return [opener for _, opener in entries], by_path
