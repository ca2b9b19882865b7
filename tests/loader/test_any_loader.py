"""Any data, read in any way, and resumed on other ranks, against oracle.py."""

import functools
import itertools
import json
import struct
from typing import Any, NamedTuple

import foreign
import masked
import numpy as np
import oracle
import pytest
from effort import EFFORT, cases
from fake_cupy import Gpu
from helpers import URING_PROBLEM, raises, take, write_documents
from hypothesis import event, given, note, settings
from hypothesis import strategies as st
from rigs import to_numpy
from variants import VARIANTS, variant

import plast_uring as pu
from plast_uring.formats.tables import token_scan
from plast_uring.loader.samples import loss

EOS = 3
BOUNDARY_FIELDS = {"position_ids", "segment_ids", "cu_seqlens", "max_seqlen"}
FORMS = {
    "pairs": ["inputs", "targets"],
    "tokens": ["input_ids"],
    "transformers": ["input_ids", "labels", "position_ids", "cu_seqlens", "max_seqlen"],
}


def write_ours(folder, shards):
    folder.rmdir()
    cuts = np.cumsum([len(shard) for shard in shards[:-1]]).tolist()
    write_documents(folder, list(itertools.chain(*shards)), cuts, shards[0][0].dtype.name, EOS)


def write_plain(folder, shards, name, header=lambda tokens: b""):
    """Shards of bare tokens may end inside a document."""
    for number, part in enumerate(np.array_split(foreign.joined(list(itertools.chain(*shards))), len(shards))):
        (folder / name.format(number)).write_bytes(header(len(part)) + part.tobytes())


plain = functools.partial(variant, write_plain, indexed=False)
WRITERS = VARIANTS | {
    **{f"plast_uring {t}": variant(write_ours, t) for t in ("u2", "u4")},
    **{f"raw {t}": plain(t, hints={"dtype": t, "format": "raw"}, name="{}.bin") for t in ("u1", "u2", "i4", "i8")},
    "plast": plain("u4", name="pretokenized_shard_{}.bin"),
    "litgpt": plain("u2", name="{}.bin", header=functools.partial(struct.pack, "<7sQBQ", b"LITPKDS", 1, 8)),
}


class Source(NamedTuple):
    dataset: Any
    documents: list[list[int]]
    in_place: bool
    has_masks: bool = False
    keeps_whole: bool = False


def one_of(*values):
    return st.sampled_from(values)


def draw_masked_source(draw, folder, name, seq_len):
    longest = draw(one_of(seq_len, seq_len // 2 + 1, 2 * seq_len), label="longest document")
    documents, masks = masked.conversations(draw(st.integers(0, 999)), draw(one_of(30, 4)), longest)
    masks[0][0] = False  # or it might be no mask
    dataset = pu.open_dataset(masked.WRITERS[name](folder, documents, masks), eos=EOS)
    documents = oracle.with_masks(documents, masks)
    if draw(one_of(False, False, True), label="split"):
        dataset, documents = dataset.split(1, 1)[1], oracle.split(documents, (1, 1), nearest=True)[1]
    return Source(dataset, documents, not name.startswith("parquet"), True, name != "datatrove")


def draw_source(draw, folder, format, seq_len):
    with_masks = [name for name in masked.WRITERS if name.split()[0] == format]
    if with_masks and draw(st.booleans(), label="masks"):
        return draw_masked_source(draw, folder, draw(one_of(*with_masks), label="variant"), seq_len)
    name = draw(one_of(*(name for name in WRITERS if name.split()[0] == format)), label="variant")
    case, rng = WRITERS[name], np.random.default_rng(draw(st.integers(0, 999)))
    sizes = [*[0] * case.empty, 1, 2, seq_len // 3 + 1, seq_len // 2 + 1, seq_len, seq_len + 1, 3 * seq_len + 2]
    shards = []
    for count in draw(st.lists(one_of(8, 1, 2, 12), min_size=1, max_size=4), label="documents in each shard"):
        lengths = rng.permutation([*rng.choice(sizes, count - 1), sizes[-1]])
        if case.length:
            lengths = [case.length] * (1 + min(lengths.sum() // case.length, 60))
        shards.append([rng.integers(4, min(np.iinfo(case.dtype).max, 200_000), n, case.dtype) for n in lengths])
    for document in itertools.chain(*shards):
        if format == "plast_uring" and case.dtype == "u2":
            document[:] = document % 50_000 + 4
        if len(document):
            document[rng.choice([-1, -1, rng.integers(len(document))])] = EOS  # with an index it must end nothing
    folder.mkdir()
    case.write(folder, shards, **case.options)
    dataset = pu.open_dataset(folder, eos=EOS, **case.hints)
    documents = [document.tolist() for document in itertools.chain(*shards) if len(document)]
    if not case.indexed:
        tokens = np.concatenate(documents)
        documents = [part.tolist() for part in np.split(tokens, np.flatnonzero(tokens == EOS) + 1) if len(part)]
    if shares := draw(one_of(None, None, (1, 1), (1, 4), (0.3, 0.5, 0.2)), label="split"):
        parts = oracle.split(documents, shares, nearest=case.indexed)
        if all(parts):
            part = draw(st.integers(0, len(shares) - 1), label="part")
            return Source(dataset.split(*shares)[part], parts[part], case.in_place)
        with raises(ValueError, "empty"):
            dataset.split(*shares)
    return Source(dataset, documents, case.in_place)


def draw_config(draw):
    return pu.Config(
        backend="mmap" if URING_PROBLEM else draw(one_of("uring", "mmap", "auto"), label="backend"),
        direct=draw(st.booleans(), label="direct"),
        ring_size=draw(one_of(1, "128KiB", "1MiB"), label="ring_size"),
        queue_depth=draw(one_of(2, 256), label="queue_depth"),
        readers=draw(one_of("auto", 1, 2, 5), label="readers"),
    )


def draw_schedule(draw, names):
    weights = st.lists(st.integers(0, 7), min_size=len(names), max_size=len(names)).filter(any)
    starts = [0, *sorted(draw(st.sets(st.integers(1, 40), max_size=2)))]
    return [(start, dict(zip(names, draw(weights), strict=True))) for start in starts]


def draw_output(draw, sources, seq_len, padded):
    """Only what can mark its padding and masks, and hold its ids and positions."""
    known = [*oracle.ALL_FIELDS, *oracle.LOSS_FIELDS]
    output = draw(st.lists(one_of(*known), min_size=1, unique=True) | one_of(*FORMS, known), label="output")
    has_masks = any(source.has_masks for source in sources)
    fields = FORMS[output] if isinstance(output, str) else output
    hides_masks = has_masks and not {"targets", "labels", *oracle.LOSS_FIELDS} & set(fields)
    if hides_masks or (padded and set(fields) <= {"inputs", "input_ids"}):
        output = fields = [*fields, "labels"]
    mask = draw(one_of(None, None, True, False), label="mask_boundaries")
    masks = bool(BOUNDARY_FIELDS & set(fields)) if mask is None else mask
    stored = max((source.dataset.dtype for source in sources), key=lambda dtype: np.iinfo(dtype).max)
    ignores = (padded or masks or has_masks) and {"targets", "labels"} & set(fields)
    fits = seq_len <= np.iinfo(stored).max and not (ignores and stored.kind == "u")
    dtype = draw(one_of(None, "int32", *["stored"] * (2 * fits)), label="dtype")
    options = {"output": output, "mask_boundaries": mask, "dtype": dtype, "copy": draw(st.booleans(), label="copy")}
    options |= {"pad_id": draw(one_of(None, 1)), "max_segments": draw(one_of(None, 5 * seq_len + 5))}
    options["ignore_index"] = draw(one_of(-100, -1))
    return options, fields, masks, np.dtype({None: "int64", "stored": stored}.get(dtype, dtype))


def by_name(batch, output):
    if output == "transformers":
        assert np.array_equal(batch["cu_seq_lens_q"], batch["cu_seq_lens_k"])
        batch = batch | {"cu_seqlens": batch["cu_seq_lens_q"], "max_seqlen": batch["max_length_q"]}
        return {name: batch[name] for name in FORMS[output]}
    if isinstance(output, str):
        return dict(zip(FORMS[output], batch if output == "pairs" else [batch], strict=True))
    return batch


@pytest.mark.parametrize("format", sorted(pu.formats.modules()))
@pytest.mark.filterwarnings("ignore:.*(order=2|sizes that fit|never ends):RuntimeWarning")
@pytest.mark.timeout(180 * EFFORT)
@settings(max_examples=cases(12, quick=5), derandomize=EFFORT == 1, print_blob=True)  # a long run looks elsewhere
@given(data=st.data())
def test_any_loader_gives_the_oracles_batches(format, tmp_path_factory, monkeypatch, data):
    draw, folder = data.draw, tmp_path_factory.mktemp("any")
    monkeypatch.setattr(loss, "HELD_BYTES", draw(one_of(0, 2**20), label="bytes of masks in memory"))
    monkeypatch.setattr(token_scan, "BLOCK_BYTES", draw(one_of(100, 2**20), label="bytes in a decoded block"))
    seq_len = draw(one_of(7, 1, 2, 16, 33, 256), label="seq_len")
    formats = [format, *draw(st.just([]) | st.lists(one_of(*sorted(pu.formats.modules())), max_size=3), label="others")]
    sources = [draw_source(draw, folder / str(number), name, seq_len) for number, name in enumerate(formats)]
    packing = draw(one_of("auto", "concat", "best_fit", "pad"), label="packing")
    packings = [("best_fit" if own.keeps_whole else "concat") if packing == "auto" else packing for own in sources]
    too_long = draw(one_of("truncate", "drop", "error"), label="too_long")
    ending = draw(one_of((False, True), (False, False), (True, True), (True, False)), label="repeat, drop_last")
    order = dict(zip(("repeat", "drop_last"), ending, strict=True))
    order["shuffle"] = draw(one_of("full", "block", False, False, True), label="shuffle")
    order["seed"] = draw(st.integers(0, 2**64 - 1), label="seed")
    padded = set(packings) != {"concat"} or ending == (False, False)
    options, fields, masks, dtype = draw_output(draw, sources, seq_len, padded)
    options |= order | {"seq_len": seq_len, "packing": packing, "too_long": too_long}
    gpu = None
    if draw(one_of(False, True), label="through the kernel"):
        gpu, options["framework"] = Gpu(seed=draw(st.integers(0, 9))).install(monkeypatch), "cupy"
    if order["shuffle"] is True:
        order["shuffle"] = "full" if all(source.in_place for source in sources) else "block"
    kept = [
        oracle.kept_whole(source.documents, seq_len, too_long)
        if source.keeps_whole and own != "concat"
        else source.documents
        for source, own in zip(sources, packings, strict=True)
    ]
    rows = [
        oracle.rows_of(texts or [], seq_len, own, "targets" in fields)
        for texts, own in zip(kept, packings, strict=True)
    ]
    names = draw(st.permutations(["web", "code", "math", "Books"]))[: len(sources)]
    source, schedule = sources[0].dataset, draw_schedule(draw, names) if len(sources) > 1 else None
    if schedule:
        source = pu.Mixture({name: own.dataset for name, own in zip(names, sources, strict=True)}, schedule)
    if not all(rows):
        event("too small")
        with raises(ValueError, "Raise seq_len" if None in kept else "too small"):
            pu.Loader(source, batch_size=1, **options)
        return

    def check(batch, ids):
        expected = oracle.batch_of(
            [None if sample < 0 else rows[number][sample] for number, sample in ids],
            seq_len,
            packed=[packings[number] != "concat" for number, _ in ids],
            ignore_index=options["ignore_index"],
            loss_of="targets" if "targets" in fields else "labels",
            mask=masks,
            pad_id=options["pad_id"] or EOS,
            max_segments=options["max_segments"],
        )
        expected["source_ids"], expected["sample_ids"] = map(list, zip(*ids, strict=True))
        batch = by_name(to_numpy(batch), options["output"])
        assert gpu is None or gpu.faults == []
        assert oracle.as_lists(batch) == {name: expected[name] for name in fields}
        assert all(batch[name].dtype == dtype for name in fields if name in oracle.ALL_FIELDS[:6])
        assert "loss_mask" not in fields or batch["loss_mask"].dtype == np.float32

    state = expected = None
    most = len(rows[0]) if ending == (False, True) and not schedule else 15  # one whole global batch must exist
    for _ in range(draw(st.integers(2, 3), label="runs")):
        world_size = draw(st.integers(1, min(3, most)), label="world_size")
        batch_size = draw(st.integers(1, min(5, most // world_size)), label="batch_size")
        own = options | {"batch_size": batch_size, "world_size": world_size, "config": draw_config(draw)}
        if order["shuffle"] == "block":  # a state overrules these
            own |= {"block_samples": draw(st.integers(1, 6)), "lanes": draw(st.none() | st.integers(1, 5))}
        if expected is None:
            order |= {"block_samples": own.get("block_samples"), "lanes": own.get("lanes") or batch_size * world_size}
            if schedule:
                del order["repeat"], order["drop_last"]
                expected = oracle.MixedOrder(dict(zip(names, map(len, rows), strict=True)), schedule, **order)
            else:
                expected = oracle.Order(len(rows[0]), **order)
        steps = [expected.step(batch_size * world_size) for _ in range(draw(one_of(5, 0, 1, 2, 11, 24), label="steps"))]
        states = set()
        for rank in range(world_size):
            note(f"rank {rank} from {state}")
            with pu.Loader(source, rank=rank, **own) as loader:
                mine = np.s_[rank * batch_size : (rank + 1) * batch_size]
                if state is not None:
                    loader.load_state_dict(json.loads(state))
                elif steps and rank == 0:
                    step = min(len(steps), len(loader)) - 1
                    check(loader.batch_at(step), steps[step][mine])
                batches = take(loader, len(steps))
                states.add(json.dumps(loader.state_dict()))
            for batch, ids in zip(batches, steps, strict=True):  # only now, so that one that was overwritten shows
                check(batch, ids[mine])
        (state,) = states
    for what in (packing, f"shuffle {order['shuffle']}", f"{len(sources)} sources"):
        event(what)
