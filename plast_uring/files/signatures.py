"""What a file's first bytes show it to be. Each pattern is too long to match tokens or text by chance."""

import re

COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a skippable frame
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ",
}
TAR = rb"(?s:.{257})ustar(\0|  \0)"
LFS_POINTER = rb"version https://git-lfs"
HEAD_BYTES = 512  # no pattern needs more

# Neither text nor tokens can be read from these. Each has what it is, and the way out.
UNREADABLE = {
    rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a\x07|\x04\x22\x4d\x18": "It is a zip, 7z, rar or lz4 archive: unpack it first",
    LFS_POINTER: "It is a Git LFS pointer: run `git lfs pull`",
    rb"/annex/objects/": "It is a git-annex pointer: run `git annex get`",
}


def compression_of(head: bytes) -> str | None:
    return next((name for name, pattern in COMPRESSIONS.items() if re.match(pattern, head)), None)


def explain(head: bytes, kinds: dict[bytes, str] = UNREADABLE) -> str | None:
    """What `kinds` says of a file that begins so."""
    return next((said for pattern, said in kinds.items() if re.match(pattern, head)), None)
