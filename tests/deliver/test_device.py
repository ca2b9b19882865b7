"""Batches on a GPU equal NumPy's. Each case runs on the double, and under the `gpu` mark on real hardware."""

import itertools

import numpy as np
import pytest
from fake_cupy import Gpu
from helpers import counting_documents, raises, take, write_bare, write_documents
from rigs import Double, Real

import plast_uring as pu

SCHEDULES = {"late": {}, "copies-first": {"eager": ["copy", "side"]}, "by-chance": {"seed": 1}}
FIELDS = ["labels", "input_ids", "sample_ids", "targets", "source_ids"]


@pytest.fixture(params=["cupy", "torch", "jax"])
def framework(request):
    return request.param


@pytest.fixture(params=[*SCHEDULES, pytest.param("real", marks=pytest.mark.gpu)])
def rig(request, framework, monkeypatch):
    if request.param == "real":
        return Real(framework)
    return Double(framework, Gpu(**SCHEDULES[request.param]), monkeypatch)


def draw(rig, loader, steps):
    """Keep every batch, on two streams in turn, and look at none until the end."""
    batches, loops = [], itertools.chain.from_iterable(itertools.repeat(loader))
    for step in range(steps):
        with rig.step(side_stream=step % 3 == 2):
            batches.append(next(loops))
    return batches


def compare(rig, data, steps, config=None, **options):
    config = pu.Config(**vars(config or pu.Config(backend="mmap")) | {"ring_size": "128KiB"})
    with pu.Loader(data, config=config, **rig.options, **options) as loader:
        batches = draw(rig, loader, steps)
    if rig.framework == "jax":
        options.setdefault("dtype", "int32")
    with pu.Loader(data, backend="mmap", **options) as loader:
        expected = take(loader, steps)
    batches = rig.fetch(batches)
    np.testing.assert_equal(batches, expected)
    return batches


@pytest.mark.parametrize("shuffle", ["full", False])
@pytest.mark.pairwise
def test_batches_that_are_kept_stay_right(rig, counting, config, shuffle):
    batches = compare(rig, counting, 100, config, seq_len=333, batch_size=5, shuffle=shuffle)
    for inputs, targets in batches:  # a token equals its position
        assert inputs.dtype == targets.dtype == ("int32" if rig.framework == "jax" else "int64")
        assert inputs.flags.c_contiguous and targets.flags.c_contiguous
        assert (inputs == inputs[:, :1] + np.arange(333)).all() and (targets == inputs + 1).all()


@pytest.mark.parametrize(
    "options",
    [
        {"output": FIELDS, "drop_last": False, "pad_id": 70_000, "dtype": "int32"},
        {"output": ["input_ids", "sample_ids"], "drop_last": False, "pad_id": 65_535, "dtype": "stored"},
        {"output": "tokens", "dtype": "stored", "shuffle": False, "copy": False},
        {"shuffle": "block", "block_samples": 3, "rank": 1, "world_size": 2, "repeat": True},
        {"drop_last": False, "rank": 2, "world_size": 3, "shuffle": False},
    ],
)
@pytest.mark.pairwise
def test_every_output(rig, counting, options):
    compare(rig, counting, 12, seq_len=300, batch_size=7, **options)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder, lengths = tmp_path_factory.mktemp("mixture"), np.random.default_rng(0).geometric(0.02, 200)
    narrow = write_documents(folder / "narrow", counting_documents(lengths), [50])
    wide = write_documents(folder / "wide", counting_documents(lengths[:70], 100_000), dtype="uint32")
    return pu.Mixture({"narrow": narrow, "wide": wide}, {"narrow": 2, "wide": 1})


@pytest.mark.parametrize(
    "options",
    [
        {"output": "transformers"},
        {"output": [*FIELDS, "segment_ids", "cu_seqlens", "max_seqlen"], "packing": "best_fit", "max_segments": 90},
        {"packing": "pad", "pad_id": 9},
    ],
)
@pytest.mark.pairwise
def test_documents_packing_and_mixtures(rig, mixture, options):
    compare(rig, mixture, 12, seq_len=100, batch_size=7, **options)


def test_too_many_segments_stop_at_their_batch(rig, tmp_path):
    data = write_documents(tmp_path / "data", counting_documents([10] * 6 + [1] * 200))
    options = {"seq_len": 10, "batch_size": 2, "shuffle": False, "backend": "mmap", "max_segments": 3}
    with pu.Loader(data, output=["cu_seqlens", "input_ids"], **options, **rig.options) as loader:
        batches = draw(rig, loader, 3)
        with raises(ValueError, "20 segments"):
            draw(rig, loader, 1)
    assert [batch["cu_seqlens"].tolist() for batch in rig.fetch(batches)] == [[0, 10, 20, 20]] * 3


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "i4", "i8"])
@pytest.mark.pairwise
def test_every_width_up_to_its_highest_id(rig, tmp_path, dtype):
    top = min(np.iinfo(dtype).max, 2**31 - 1)
    data = write_bare(tmp_path, (top - np.arange(200)).astype(dtype), [77])
    compare(rig, data, 5, seq_len=9, batch_size=1)


def test_seek_and_resume_while_copies_are_under_way(rig, counting):
    options = {"seq_len": 100, "batch_size": 3, "config": pu.Config(backend="mmap", ring_size="256KiB")}
    blocks = pu.Loader(counting, shuffle="block", block_samples=7, **options)
    with pu.Loader(counting, **rig.options, **options) as loader, pu.Loader(counting, **options) as plain:
        batches, expected = [], []
        for move in (lambda one: one.seek(20), lambda one: one.load_state_dict(blocks.state_dict()), iter):
            batches += [*draw(rig, loader, 9), loader.batch_at(4)]
            expected += [*take(plain, 9), plain.batch_at(4)]
            move(loader), move(plain)
    np.testing.assert_equal(rig.fetch(batches), expected)


def test_a_bad_token_stops_at_its_batch(rig, tmp_path):
    tokens = np.arange(1000, dtype="i4")
    tokens[555] = -1
    with pu.Loader(
        write_bare(tmp_path, tokens), seq_len=10, batch_size=2, shuffle=False, backend="mmap", **rig.options
    ) as loader:
        batches = draw(rig, loader, 27)
        with raises(ValueError, "token 555"):
            draw(rig, loader, 1)
    assert np.ravel([inputs for inputs, _ in rig.fetch(batches)]).tolist() == list(range(540))


@pytest.mark.gpu
def test_batches_are_on_the_gpu_and_belong_to_the_framework(framework, counting):
    with pu.Loader(counting, seq_len=100, batch_size=8, framework=framework, device="cuda") as loader:
        for inputs, _ in (next(iter(loader)), loader.batch_at(3)):
            assert inputs.__dlpack_device__()[0] == 2  # CUDA
            if framework == "jax":
                __import__("jax").jit(lambda x: x + 1, donate_argnums=0)(inputs).block_until_ready()
                assert inputs.is_deleted()
