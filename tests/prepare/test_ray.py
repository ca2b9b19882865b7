"""`executor="ray"`, on a real Ray of one machine."""

import importlib.util
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import SUPPORT, contents, pretokenize, python_command, raises, write_jsonl

HAS_RAY = "ray" in os.environ.get("TEST_EXTRAS", "").split() or importlib.util.find_spec("ray")  # without an import
# Ray reads these as it is imported. The first keeps it on loopback, and from asking the network for its own address.
PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "local"}
# On a busy machine Ray would give up on its own processes, or kill workers for their memory.
PATIENT = {
    "RAY_gcs_server_port_wait_time_s": "600",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_health_check_failure_threshold": "200",
    "RAY_memory_monitor_refresh_ms": "0",
}
# In a process of its own, since Ray leaves threads and signal handlers behind.
PROGRAM = """
    import contextlib, os, pathlib, sys, tempfile, helpers, ray
    import psutil  # Ray brings it along
    from plast_uring.prepare import ray_pool

    corpus, bad, out = map(pathlib.Path, sys.argv[1:])
    # Even with the dashboard and usage statistics off, this server would query the clouds' metadata addresses.
    assert callable(ray._private.node.Node.start_api_server)
    ray._private.node.Node.start_api_server = lambda *args, **options: None


    class Mortal(ray_pool._Actor):
        def perform(self, task):
            result = super().perform(task)
            for name in ("always", "first", "second"):
                if (out / name).exists() and ("2.jsonl.gz" in task.doing or name == "first"):
                    if name != "always":
                        (out / name).unlink(missing_ok=True)
                    os.kill(os.getpid(), 9)  # its files are written, and its answer is lost
            return result


    with tempfile.TemporaryDirectory() as scratch:  # pytest's folders are too long for a socket's path
        # A count of 0 skips the search for TPUs, which also leads to a metadata address.
        options = dict(num_cpus=2, num_gpus=0, resources={"TPU": 0}, object_store_memory=80 * 2**20)
        options.update(include_dashboard=False, log_to_driver=False, _temp_dir=scratch)
        init, shutdown, shutdowns = ray.init, ray.shutdown, []

        def init_patiently():  # no setting changes the 30 s that a node has to start in
            for _ in range(4):
                try:
                    return init(**options)
                except Exception as error:
                    print(f"Ray did not start: {error}", file=sys.stderr)
                    shutdown()
            return init(**options)

        ray.init = init_patiently
        ray.shutdown = lambda: shutdowns.append(1)  # the cluster that the first job starts is kept for the others
        try:
            with helpers.raises(ValueError, "bad.jsonl, line 2"):
                helpers.pretokenize(bad, out / "bad", executor="ray")
            assert shutdowns == [1]
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # the job's workers are ending
                    for socket in process.net_connections():
                        assert socket.laddr.ip in ("127.0.0.1", "::1", "::ffff:127.0.0.1"), (process, socket)
            ray_pool._Actor = Mortal
            for name in ("first", "second"):
                (out / name).touch()
            helpers.pretokenize(corpus, out / "retried", executor="ray", shuffle_documents=1, workers=3)
            assert not (out / "first").exists() and not (out / "second").exists()
            (out / "always").touch()
            ray_pool._ATTEMPTS = 2
            with helpers.raises(RuntimeError, "lost a worker 2 times", "2.jsonl.gz"):
                helpers.pretokenize(corpus, out / "resumed", executor="ray", workers=1)
            assert shutdowns == [1]
        finally:
            shutdown()
"""


@pytest.mark.timeout(600)
@pytest.mark.skipif(not HAS_RAY, reason="needs Ray, which `make setup-dev` installs")
def test_ray_gives_the_bytes_of_one_local_worker_though_it_loses_some(tmp_path, mixed):
    bad = write_jsonl(tmp_path / "bad.jsonl", ["a", None])
    path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    command, environment = python_command(PROGRAM, mixed.folder, bad, tmp_path), PRIVATE | PATIENT
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.glob("resumed/.unfinished/*.done"))
    pretokenize(mixed.folder, tmp_path / "resumed")
    assert contents(tmp_path / "resumed") == mixed.bytes
    pretokenize(mixed.folder, tmp_path / "local", shuffle_documents=1, workers=1)
    assert contents(tmp_path / "retried") == contents(tmp_path / "local")


def test_a_ray_that_does_not_start_is_reported(tmp_path, mixed, monkeypatch):
    def init():
        raise Exception("The node timed out.")

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: False, init=init))
    with raises(RuntimeError, "The node timed out.", "RAY_ADDRESS"):
        pretokenize(mixed.folder, tmp_path, executor="ray")


def test_without_ray_the_extra_is_named(tmp_path, mixed, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with raises(ValueError, "[ray]"):
        pretokenize(mixed.folder, tmp_path, executor="ray")
