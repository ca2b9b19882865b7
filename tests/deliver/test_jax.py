"""JAX on several CPU devices, and in several processes."""

import json
import socket
import subprocess

import numpy as np
import pytest
from helpers import needs, python_command, raises, take

import plast_uring as pu

jax = needs("jax")
from jax.sharding import Mesh, NamedSharding, PartitionSpec  # noqa: E402

OPTIONS = {"seq_len": 50, "batch_size": 4, "backend": "mmap"}


def sharding(*spec):
    return NamedSharding(Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model")), PartitionSpec(*spec))


def test_arrays_are_int32_and_stay_right_when_others_are_donated(counting):
    double = jax.jit(lambda array: 2 * array, donate_argnums=0)
    options = OPTIONS | {"config": pu.Config(ring_size="80KiB"), "shuffle": False, "copy": False}
    batches = list(pu.Loader(counting, framework="jax", device="cpu", **options))
    assert all(isinstance(array, jax.Array) and array.dtype == "int32" for batch in batches for array in batch)
    assert np.ravel([double(inputs) for inputs, _ in batches]).tolist() == list(range(0, 20_000, 2))
    assert np.ravel([targets for _, targets in batches]).tolist() == list(range(1, 10_001))


def test_the_device_is_picked(counting):
    third = jax.devices("cpu")[2]
    for device in (third, "cpu:2", jax.sharding.SingleDeviceSharding(third)):
        assert pu.Loader(counting, framework="jax", device=device, **OPTIONS).batch_at(0)[0].devices() == {third}
    with raises(RuntimeError, "cpu:4"):
        pu.Loader(counting, framework="jax", device="cpu:4", **OPTIONS)


def test_64_bits_are_never_narrowed_in_silence(counting):
    with raises(ValueError, "jax_enable_x64"):
        pu.Loader(counting, framework="jax", device="cpu", dtype="int64", **OPTIONS)
    with jax.enable_x64():
        loader = pu.Loader(counting, framework="jax", device="cpu", dtype="int64", **OPTIONS)
        assert loader.batch_at(0)[0].dtype == "int64"


@pytest.mark.parametrize("spec", [(), ("data",), (("model", "data"),), ("data", "model")])
def test_a_sharding_gives_one_global_array(counting, spec):
    options = OPTIONS | {"output": ["targets", "sample_ids"]}
    batches = take(pu.Loader(counting, framework="jax", device=sharding(*spec), **options), 5)
    for batch, expected in zip(batches, take(pu.Loader(counting, **options), 5), strict=True):
        assert batch["targets"].sharding == sharding(*spec) and batch["sample_ids"].sharding == sharding(*spec[:1])
        for name, array in batch.items():
            assert all(np.array_equal(part.data, expected[name][part.index]) for part in array.addressable_shards)


def test_a_batch_that_does_not_divide_is_refused_at_once(counting):
    with raises(ValueError, "batch_size"):
        pu.Loader(counting, framework="jax", device=sharding("data"), **OPTIONS | {"batch_size": 3})


def test_each_process_reads_only_its_own_rows(counting):
    code = """
        import json, sys, jax, numpy as np, plast_uring as pu
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        address, process, *shards = sys.argv[1:]
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_cpu_collectives_implementation", None)
        jax.distributed.initialize(
            address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        data, results = pu.open_dataset(shards, dtype="u2", format="raw"), []
        mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("across", "within"))
        for rows, batch_size in ((("across", "within"), 4), (("within", "across"), 4), ("within", 8)):
            device = NamedSharding(mesh, PartitionSpec(rows))
            loader = pu.Loader(data, seq_len=50, batch_size=batch_size, framework="jax", device=device, backend="mmap")
            inputs, _ = loader.batch_at(3)
            parts = {part.index[0].start: part.data.tolist() for part in inputs.addressable_shards}
            results.append([inputs.shape, loader.stats()["bytes"], sum((parts[at] for at in sorted(parts)), [])])
        print(json.dumps(results))
    """
    shards = [shard.path for shard in counting._source.layout.shards]
    with socket.socket() as reserved:  # so that no other test's server is given the port before JAX listens on it
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        commands = [python_command(code, f"127.0.0.1:{reserved.getsockname()[1]}", n, *shards) for n in (0, 1)]
        processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
        try:
            results = [json.loads(process.communicate(timeout=150)[0]) for process in processes]
        finally:
            for process in processes:
                process.kill()
    whole = pu.Loader(counting, **OPTIONS | {"batch_size": 8}).batch_at(3)[0].tolist()
    for process, (in_runs, interleaved, replicated) in enumerate(results):
        share = pu.Loader(counting, rank=process, world_size=2, **OPTIONS)
        share.batch_at(3)
        assert in_runs == interleaved and in_runs[1] == share.stats()["bytes"] < replicated[1]
        assert in_runs[0] == [8, 50] and in_runs[2] == whole[4 * process : 4 * process + 4]
        assert replicated[0] == [8, 50] and replicated[2] == whole
