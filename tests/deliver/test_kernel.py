"""What makes the fields on a GPU: the kernel, JAX's compiled call, and what a batch costs the caller."""

import dataclasses
import os
import threading

import numpy as np
import oracle
import pytest
from effort import cases
from fake_cupy import Gpu
from helpers import TESTS, counting_documents, needs, pretokenize, raises, take, write_documents, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from rigs import Double, refusing_a_wrong_kernel, to_numpy

import plast_uring as pu
from plast_uring.deliver import kernel

ALL = [*oracle.ALL_FIELDS]
SMALL = {"seq_len": 100, "batch_size": 5, "backend": "mmap"}


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    lengths = np.random.default_rng(0).geometric(0.03, 600)
    return write_documents(tmp_path_factory.mktemp("kernel") / "data", counting_documents(lengths), [200])


@pytest.mark.parametrize("framework", ["cupy", "jax"])
def test_the_kernel_writes_the_oracles_fields(framework, tmp_path_factory, monkeypatch):
    """Rows that end before, at and after the end of a block of threads, and documents as short as one token."""
    rig = Double(framework, Gpu(seed=0), monkeypatch)

    @settings(max_examples=cases(25, quick=25) if framework == "cupy" else cases(5, quick=3))
    @given(
        seq_len=st.sampled_from([255, 1, 2, 256, 257, 700]),
        batch_size=st.integers(1, 4),
        mean_length=st.sampled_from([40, 1, 3, 900]),
        packing=st.sampled_from(["best_fit", "concat", "pad"]),
        stored=st.sampled_from(["uint16", "uint32"]),
        mask=st.booleans(),
        bounded=st.booleans(),
    )
    def check(seq_len, batch_size, mean_length, packing, stored, mask, bounded):
        lengths = np.random.default_rng(seq_len).geometric(1 / mean_length, 3 + 5 * seq_len // mean_length)
        texts = counting_documents([*lengths, seq_len + 1], 1 if stored == "uint16" else 70_000)
        data = write_documents(tmp_path_factory.mktemp("drawn") / "data", texts, dtype=stored)
        rows = oracle.rows_of(texts, seq_len, packing, True)
        options = {"pad_id": 5, "max_segments": batch_size * seq_len if bounded else None}
        sizes = {"seq_len": seq_len, "batch_size": batch_size, "config": pu.Config(backend="mmap", ring_size=1)}
        options_of_loader = {"packing": packing, "mask_boundaries": mask, "drop_last": False, **options, **sizes}
        with pu.Loader(data, output=ALL, **options_of_loader, **rig.options) as loader:
            batches = take(loader, min(len(loader), 12))
        for batch in rig.fetch(batches):
            ids = batch["sample_ids"].tolist()
            own = [None if sample < 0 else rows[sample] for sample in ids]
            expected = oracle.batch_of(own, seq_len, packed=packing != "concat", mask=mask, **options)
            assert oracle.as_lists(batch) == expected | {"sample_ids": ids, "source_ids": [min(i, 0) for i in ids]}

    check()


@pytest.mark.parametrize(
    ("framework", "expected"),
    [
        (framework, ["getDevice", "get_current_stream", "streamIsCapturing", *["streamWaitEvent"] * 2, *rest])
        for framework in ("cupy", "torch")
        for rest in [[*["empty"] * 9, "launch", "eventRecord"]]
    ]
    + [("jax", ["launch"])],
)
def test_the_calls_that_a_batch_makes_in_the_callers_thread(framework, expected, documents, monkeypatch):
    """With every field. They cover the ends of chunks, and nothing is compiled after the loader was made."""
    rig = Double(framework, Gpu(), monkeypatch)
    with pu.Loader(documents, output=ALL, **SMALL, **rig.options) as loader:
        take(loader, 1)
        rig.gpu.calls.clear()
        take(loader, 30)
        assert [name for thread, name in rig.gpu.calls if thread is threading.current_thread()] == 30 * expected


@pytest.mark.parametrize("max_segments", [None, 200])
@pytest.mark.parametrize("sharded", [False, True])
def test_jax_compiles_once_and_transfers_nothing_for_a_batch(documents, monkeypatch, max_segments, sharded):
    """Real JAX on the CPU, which imports the double's memory."""
    jax = needs("jax")
    from plast_uring.deliver import jax_fields, to_jax

    Gpu(eager=["copy"]).install(monkeypatch)
    monkeypatch.setattr(to_jax, "_gpu_of", lambda device: 0)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("rows",))
    device = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")) if sharded else "cpu"
    options = SMALL | {"batch_size": 4, "output": ALL, "max_segments": max_segments, "dtype": "int32"}
    jax_fields.compiled.cache_clear()
    strict = jax.numpy_rank_promotion("raise")
    with strict, jax.set_mesh(mesh), pu.Loader(documents, framework="jax", device=device, **options) as loader:
        with jax.transfer_guard_host_to_device("allow" if sharded else "disallow_explicit"):
            batches = take(loader, 40)
        assert jax_fields.compiled(loader._producer.output, 4)._cache_size() == 1
    assert len({np.unique(batch["cu_seqlens"]).size for batch in batches}) > 3
    assert len(batches[0]["targets"].devices()) == len(batches[0]["cu_seqlens"].devices()) == 1 + sharded
    np.testing.assert_equal(to_numpy(batches), take(pu.Loader(documents, **options), 40))


def test_jax_keeps_64_bits_where_it_is_allowed_to(tmp_path, monkeypatch):
    jax, tokens = needs("jax"), 2**40 + np.arange(201)
    tokens.tofile(tmp_path / "0.bin")
    rig, data = Double("jax", Gpu(), monkeypatch), pu.open_dataset(tmp_path, dtype="i8", format="raw")
    with jax.enable_x64(), pu.Loader(data, dtype="int64", **SMALL | {"batch_size": 2}, **rig.options) as loader:
        _, targets = rig.fetch(next(iter(loader)))
        rig.gpu.idle = True  # what is still queued would run outside this block
    assert sorted(targets.ravel()) == tokens[1:].tolist()


def test_a_change_to_one_field_spares_the_backward_pass_through_another(documents, monkeypatch):
    torch, rig = needs("torch"), Double("torch", Gpu(eager=["copy", "default"]), monkeypatch)
    with pu.Loader(documents, **SMALL, **rig.options) as loader:
        (inputs, targets), (later, _) = take(loader, 2)
    loss = torch.nn.Embedding(60_000, 1)(inputs).sum()
    targets.zero_(), later.zero_()
    loss.backward()
    assert inputs.all()


def test_real_text_trains_a_model_as_it_does_from_the_cpu(tmp_path, monkeypatch):
    torch = needs("torch")
    monkeypatch.syspath_prepend(TESTS.parent / "examples")
    from tiny_gpt import TinyGpt

    paragraphs = (TESTS.parent / "README.md").read_text().split("\n\n")
    data = pretokenize(write_jsonl(tmp_path / "a.jsonl", paragraphs), tmp_path / "tokens")

    def losses(device):
        torch.manual_seed(0)
        model = TinyGpt(257, 16)
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        options = {"seq_len": 16, "batch_size": 8, "packing": "best_fit", "backend": "mmap"}
        with pu.Loader(data, framework="torch", device=device, **options) as loader:
            for inputs, targets in take(loader, 10):
                loss = model(inputs.cpu(), targets.cpu())
                loss.backward(), optimizer.step(), optimizer.zero_grad()
                yield loss.item()

    expected = list(losses("cpu"))
    gpu = Double("torch", Gpu(), monkeypatch).gpu
    assert list(losses("cuda")) == expected and expected[-1] < expected[0]
    assert sum(name == "launch" for _, name in gpu.calls) >= 10


@pytest.mark.parametrize(
    ("right", "wrong", "field"),
    [
        ("content == NEXT_TOKENS]", "0]", "targets"),
        ("place.position == 0", "false", "labels"),
        ("row.runs_on &&", "false &&", "targets"),
        ("place.is_padding ||", "", "inputs"),
        ("place.segment + 1", "place.segment", "segment_ids"),
        ("rows[0].first - 1", "rows[0].first", "cu_seqlens"),
        ("= rows[row].sample_id", "= (int)rows[row].sample_id", "sample_ids"),
    ],
)
def test_a_kernel_that_differs_from_the_host_is_refused_at_once(documents, monkeypatch, right, wrong, field):
    with refusing_a_wrong_kernel(monkeypatch, right, wrong, field):
        pu.Loader(documents, output=ALL, framework="cupy", **SMALL)


def test_without_nvrtc_the_error_names_what_to_install(documents, monkeypatch):
    def missing(source, name):
        raise OSError("libnvrtc.so.12: cannot open shared object file")

    Gpu().install(monkeypatch).compile = missing
    with raises(RuntimeError, "libnvrtc.so.12", "NVRTC", ".[cuda12]", ".[cuda13]"):
        pu.Loader(documents, framework="cupy", **SMALL)


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_nvrtc_compiles_the_kernel(documents, architecture):
    """With the options that `RawKernel` would use, which need CUDA's headers too. The extra `cuda12` brings both."""
    if "nvrtc" not in os.environ.get("TEST_EXTRAS", "").split():
        try:
            needs("cupy").cuda.nvrtc.getVersion()
        except (RuntimeError, OSError):
            pytest.skip("needs NVRTC")
    cupy = needs("cupy")
    options = cupy._core.core.assemble_cupy_compiler_options((f"-arch=sm_{architecture}",))
    for own in (
        {"output": [*ALL, "loss_mask"]},
        {"output": "pairs"},
        {"output": "tokens", "dtype": "stored"},
        {"output": ["max_seqlen"]},
    ):
        output = pu.Loader(documents, **SMALL, **own)._producer.output
        source = kernel.source_for(dataclasses.replace(output, masked=True))
        binary, _ = cupy.cuda.compiler._NVRTCProgram(source, method="cubin").compile(options)
        assert binary.startswith(b"\x7fELF") and b"make_fields" in binary
