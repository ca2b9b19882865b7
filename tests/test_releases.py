"""What each release wrote still opens and gives the same batches, and what it offered is still there.

scripts/record_release.py makes a release's folder. A failure here is a fault in the code: never record one again.
"""

import json
import shutil
import sys

import numpy as np
import public_surface
import pytest
import record_release as release
from helpers import contents, needs, raises, texts_of

import plast_uring as pu
from plast_uring.cli import main

FOLDERS = sorted(release.RELEASES.glob("[0-9]*"))
CASES = [case for folder in FOLDERS for case in sorted(folder.glob("cases/*.json"))]
each_release = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
since_0_2 = pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
each_case = pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parents[1].name}-{path.stem}")


def load(path, **changes):
    return release.open_loader(path.parents[1], json.loads(path.read_text())["arguments"] | changes)


def documents(folder):
    """From the text and the vocabulary alone."""
    ids = json.loads((folder / "tokens/tokenizer.json").read_text())["model"]["vocab"]
    lines = [line for file in sorted(folder.glob("corpus/*")) for line in file.read_text().splitlines()]
    return [[ids[word] for word in [*json.loads(line)["text"].split(), "</s>"]] for line in lines]


def assert_same_shards(new_folder, old_folder):
    """In the kinds of file that the old one has."""
    old = {path.name: path.read_bytes() for path in old_folder.glob("shard_*")}
    suffixes = {path.suffix for path in old_folder.glob("shard_*")}
    new = {path.name: path.read_bytes() for path in new_folder.glob("shard_*") if path.suffix in suffixes}
    assert new == old and len(old) > 2


def test_this_release_is_recorded_once(monkeypatch):
    folder = release.RELEASES / pu.__version__
    before = contents(folder)
    assert {path.stem for path in folder.glob("cases/*")} == set(release.CASES)
    monkeypatch.setattr(sys, "argv", ["record_release.py"])
    with pytest.raises(SystemExit, match="must never change"):
        release.main()
    assert contents(folder) == before


@each_release
@pytest.mark.parametrize(("name", "count"), [("tokens", 70), ("table", 60)])
def test_a_dataset_holds_its_text(folder, name, count):
    data = pu.open_dataset(folder / name)
    assert [data.document(number).tolist() for number in range(data.num_documents)] == documents(folder)[:count]
    assert main(["verify", str(folder / name)]) == 0


@each_release
def test_the_same_text_gives_the_same_shards(folder, tmp_path):
    release.tokenize(folder, tmp_path, folder / "tokens/tokenizer.json")
    assert_same_shards(tmp_path, folder / "tokens")


@since_0_2
def test_conversations_keep_their_masks_and_origins(folder, tmp_path):
    data, rows = pu.open_dataset(folder / "chat"), (folder / "chats.jsonl").read_text().splitlines()
    assert data.num_documents == len(rows) and main(["verify", str(folder / "chat")]) == 0
    for number, row in enumerate(rows):
        turns = [(turn["role"], [*turn["content"].encode(), 256]) for turn in json.loads(row)["messages"]]
        assert data.document(number).tolist() == [i for role, ids in turns for i in [*f"{role}: ".encode(), *ids]]
        answers = [i for role, ids in turns if role == "assistant" for i in ids]
        assert data.document(number)[data.mask(number)].tolist() == answers
        assert data.origin(number) == {"file": "chats.jsonl", "row": number + 1}
    release.prepare_chat(folder, tmp_path)
    assert_same_shards(tmp_path, folder / "chat")


@each_release
@pytest.mark.parametrize("kind", release.LONG_INPUTS)
def test_long_files_are_cut_into_the_same_shards(folder, kind, tmp_path):
    recorded = json.loads((folder / "long-shards.json").read_text())[kind]
    assert release.long_shards(folder, kind, tmp_path) == recorded and len(recorded) > 2
    assert texts_of(pu.open_dataset(tmp_path / kind)) == release.long_texts() * (1 + (kind == "parquet"))


@each_case
def test_a_seed_gives_the_same_batches(path, config):
    case = json.loads(path.read_text())
    with load(path, config=config) as loader:
        if "start" in case:
            loader.load_state_dict(case["start"])
        assert release.batches(loader, len(case["before"])) == case["before"]
        state = json.loads(json.dumps(loader.state_dict()))
        assert release.batches(loader, len(case["after"])) == case["after"]
    for name in ("block_samples", "lanes"):  # on larger data, other defaults would give another order
        assert state.get(name) == case["state"].get(name)


@each_case
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_state_goes_on_with_the_same_batches(path, world_size):
    case = json.loads(path.read_text())
    rows = case["arguments"]["batch_size"] // world_size
    for rank in range(world_size):
        with load(path, batch_size=rows, rank=rank, world_size=world_size, backend="mmap") as loader:
            loader.load_state_dict(case["state"])
            share = [{name: field[rank * rows :][:rows] for name, field in batch.items()} for batch in case["after"]]
            assert release.batches(loader, len(share)) == share


@each_release
@pytest.mark.parametrize("name", ["full", "block", "parquet"])
def test_the_recorded_rows_are_windows_of_the_text(folder, name):
    case, stream = json.loads((folder / f"cases/{name}.json").read_text()), np.concatenate(documents(folder))
    for batch in case["before"] + case["after"]:
        assert batch["inputs"] == [stream[8 * sample :][:8].tolist() for sample in batch["sample_ids"]]


@each_case
def test_a_newer_state_is_refused(path):
    """Before anything else in it is looked at: a newer one may have other keys."""
    with load(path, backend="mmap") as loader:
        newer = loader.state_dict()["version"] + 1
        for state in (json.loads(path.read_text())["state"], {}):
            with raises(ValueError, f"version {newer}", "Upgrade"):
                loader.load_state_dict(state | {"version": newer})


@each_release
def test_a_newer_manifest_is_refused(folder, tmp_path):
    path = shutil.copytree(folder / "tokens", tmp_path / "tokens") / "manifest.json"
    for manifest in (json.loads(path.read_text()), {"format": "plast_uring"}):
        path.write_text(json.dumps(manifest | {"version": 99}))
        with raises(ValueError, path, "version 99", "Upgrade"):
            pu.open_dataset(path.parent)


@each_release
def test_a_newer_offline_index_is_refused(folder, tmp_path):
    path = shutil.copytree(folder / "table", tmp_path / "table") / "plast_uring.index"
    content = path.read_bytes()
    path.write_bytes(content[:8] + (99).to_bytes(8, "little") + content[16:])
    with raises(ValueError, path, "version 99"):
        pu.open_dataset(path.parent)


def breaks(old, new):
    """The facts that no longer hold, and what an old call now lacks."""
    required = {fact for fact in old | new if ": requires " in fact}
    demands = {fact for fact in required - old if f"{fact.partition(': ')[0]}: can be called" in old}
    return sorted(old - new - required | demands)


@each_release
def test_the_public_surface_only_grows(folder):
    needs("torch")
    broken = breaks(set((folder / "surface.txt").read_text().splitlines()), public_surface.facts(folder))
    # The one exception: the default is now "auto", which means "concat" for all data that has no loss masks.
    assert [fact for fact in broken if not fact.endswith(": packing is 'concat' by default")] == []


def test_an_adapters_surface_is_read_from_its_source(tmp_path):
    (path := tmp_path / "mine.py").write_text(
        "import absent\n__all__ = ['A']\nclass A(absent.B):\n"
        "    def __init__(self, data: absent.C, *, seed: int = 1, kind=absent.D): ...\n"
        "    class Config:\n        size: int\n        _own: int\n"
    )
    assert {fact.removeprefix("plast_uring.adapters.mine") for fact in public_surface.adapter_facts(path)} == {
        ": has A",
        *(f".A: {fact}" for fact in ("can be called", "takes data", "takes data in place 1", "requires data")),
        *(f".A: {fact}" for fact in ("takes seed", "seed is 1 by default", "takes kind", "has Config")),
        ".A.Config: has size",
    }


@pytest.mark.parametrize(
    ("changed", "is_fine"),
    [
        (lambda a, b=1, c=2, *, d=3: None, True),
        (lambda a=0, b=1: None, True),
        (lambda a: None, False),
        (lambda a, b=2: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a, c=0, b=1: None, False),
        (lambda a, b=1, *, c: None, False),
    ],
)
def test_what_counts_as_a_break(changed, is_fine):
    old, new = (set(public_surface.call_facts("f", function)) for function in (lambda a, b=1: None, changed))
    assert (breaks(old, new) == []) == is_fine
