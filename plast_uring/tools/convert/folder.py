"""What a conversion may replace in its output folder."""

from collections.abc import Callable, Sequence

from ...errors import ExistsError
from ...files import publish
from ...formats import modules, native
from ...formats.native import manifest
from ...formats.tables import offline_index

_OTHER_INDEXES = ("index.json", "_index.json", "state.json", "dataset_dict.json")


def replaced(
    out: publish.LocalDestination | publish.RemoteDestination,
    writers: Sequence[Callable[[str], object]],
    definition: bytes | None,
    overwrite: bool,
) -> list[str]:
    """The files to remove, a manifest first. Raises without `overwrite`, or for files that no conversion writes."""
    if not overwrite and (out.work / publish.JOB_FILE).exists():
        raise publish.exists(out.place, "it has the unfinished work of another job")
    names = out.names()
    own = [name for name in names if name == offline_index.NAME or any(writes(name) for writes in writers)]
    if definition and native.TOKENIZER_FILE in names and out.read(native.TOKENIZER_FILE) != definition:
        own.append(native.TOKENIZER_FILE)
    suffixes = (".idx", ".mds", *(suffix for module in modules().values() for suffix in module.SUFFIXES))
    shards = [name for name in names if name.endswith(suffixes) and name[0] != "."]
    if others := {*shards, *set(names).intersection(_OTHER_INDEXES)}.difference(own):
        raise ExistsError(
            f"{out.place} holds {min(others)}, which would be read together with the output, and which convert does "
            "not remove. Choose another folder."
        )
    if own and not overwrite:
        raise publish.exists(out.place, f"it has {own[0]}")
    return sorted(own, key=lambda name: name != manifest.NAME)
