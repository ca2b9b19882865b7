import errno
import sys

import pytest
from helpers import id_loader, needs_uring, raises, run_python, run_quietly

import plast_uring as pu


def test_defaults(monkeypatch):
    monkeypatch.delenv("PLAST_URING_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert vars(pu.Config()) == {
        "backend": "auto",
        "direct": "auto",
        "verify": "auto",
        "advice": "auto",
        "ring_size": 2**26,
        "queue_depth": 256,
        "readers": "auto",
        "fetch_size": "auto",
        "fetch_ahead": 128 * 2**20,
        "fetch_concurrency": 64,
        "fastokens": True,
        "fetch_timeout": 30,
        "fetch_retries": "auto",
        "cache_dir": "/caches/plast_uring",
        "cache_size": 2**35,
    }


def test_argument_beats_environment_beats_file(tmp_path, monkeypatch):
    (tmp_path / "a.toml").write_text('backend = "mmap"\ndirect = true\nring_size = "1.5 MiB"\nqueue_depth = 4\n')
    monkeypatch.setenv("PLAST_URING_CONFIG", str(tmp_path / "a.toml"))
    monkeypatch.setenv("PLAST_URING_DIRECT", "False")
    monkeypatch.setenv("PLAST_URING_QUEUE_DEPTH", "16")
    expected = dict(backend="mmap", direct=False, advice="auto", ring_size=3 * 2**19, queue_depth=32)
    assert vars(pu.Config(queue_depth=32)).items() >= expected.items()


@needs_uring
def test_each_switch_reaches_the_loader(counting, tmp_path, monkeypatch):
    file = tmp_path / "a.toml"
    file.write_bytes('\ufeffbackend = "mmap"\r\n'.encode())
    assert id_loader(counting, backend=None).backend == "uring"
    assert id_loader(counting, backend=None, config=file).backend == "mmap"
    assert id_loader(counting, backend="uring", config=pu.Config(backend="mmap")).backend == "uring"
    monkeypatch.setenv("PLAST_URING_BACKEND", "uring")
    assert id_loader(counting, backend=None, config=file).backend == "uring"
    monkeypatch.setenv("PLAST_URING_BACKEND", "mmap")
    assert id_loader(counting, backend=None, config=pu.Config(queue_depth=2)).backend == "mmap"
    assert id_loader(counting, backend="auto").backend == "uring"


@pytest.mark.parametrize(("text", "size"), [("4096", 4096), ("2GB", 2 * 10**9), ("2 gib", 2**31), ("10B", 10)])
def test_sizes(text, size):
    assert pu.Config(ring_size=text).ring_size == size


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("backnd = 'mmap'", "'backend'"),
        ("backend = mmap", "line 1"),
        ("ring_size = '64M'", "64MiB"),
        ("direct = 2", "direct"),
        ("readers = 'many'", "'auto' or a number from 1 to 64"),
        ("readers = 0", "readers"),
        ("readers = true", "readers"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, text, words):
    (tmp_path / "a.toml").write_text(text)
    with raises(ValueError, "a.toml", words):
        pu.Config(file=tmp_path / "a.toml")


def test_readers_are_a_number_or_auto(tmp_path, monkeypatch):
    (tmp_path / "a.toml").write_text("readers = 3\n")
    assert pu.Config(file=tmp_path / "a.toml").readers == 3
    monkeypatch.setenv("PLAST_URING_READERS", "8")
    assert (pu.Config(file=tmp_path / "a.toml").readers, pu.Config(readers="auto").readers) == (8, "auto")


def test_a_missing_file_and_a_wrong_variable_are_named(tmp_path, monkeypatch):
    with raises(FileNotFoundError, "none.toml"):
        pu.Config(file=tmp_path / "none.toml")
    monkeypatch.setenv("PLAST_URING_QUEUE_DEPTH", "0")
    with raises(ValueError, "PLAST_URING_QUEUE_DEPTH"):
        pu.Config()


BLOCKED = """
    import sys, warnings, pathlib, numpy as np, seccomp, plast_uring as pu
    from helpers import *
    data = write_bare(pathlib.Path(sys.argv[1]), np.arange(5000, dtype="u2"))
    def make(**options):
        return pu.Loader(data, seq_len=10, batch_size=4, **options)
    expected, early = list(make(backend="uring")), make()
    seccomp.block(int(sys.argv[2]), seccomp.fail_with(int(sys.argv[3])))
    for new in (make, lambda: early):  # the second was made while io_uring still worked
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loader = new()
            assert np.array_equal(list(loader), expected) and np.array_equal(loader.batch_at(0), next(iter(loader)))
        assert loader.backend == "mmap" and len(caught) == 1, caught
        print(caught[0].message)
    with raises(OSError, "io_uring is not available", "backend='mmap'"):
        make(backend="uring")
"""


@needs_uring
@pytest.mark.parametrize(
    ("syscall", "code", "cause"),
    [
        (425, errno.EPERM, "seccomp"),
        (425, errno.ENOSYS, "gVisor"),
        (425, errno.ENOMEM, "memlock"),
        (426, errno.EPERM, "seccomp"),
    ],
)
def test_auto_falls_back_under_seccomp(tmp_path, syscall, code, cause):
    warnings = run_quietly(BLOCKED, tmp_path, syscall, code).splitlines()
    assert [cause in text and errno.errorcode[code] in text for text in warnings] == [True, True]


@needs_uring
@pytest.mark.parametrize(("backend", "status"), [("mmap", 0), ("auto", -31)])
def test_the_mmap_backend_never_calls_io_uring(tmp_path, backend, status):
    code = """
        import sys, resource, numpy as np, seccomp
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        seccomp.block(seccomp.IO_URING_SETUP, seccomp.KILL)
        import plast_uring as pu
        np.arange(99, dtype="u2").tofile(sys.argv[1])
        assert len(list(pu.Loader(pu.open_dataset(sys.argv[1], dtype="u2"), seq_len=7, batch_size=2))) == 7
    """
    assert run_python(code, tmp_path / "a.bin", env={"PLAST_URING_BACKEND": backend}).returncode == status


def test_a_build_without_liburing_says_how_to_get_it(counting, monkeypatch):
    monkeypatch.setitem(sys.modules, "plast_uring.engine._uring", None)
    with pytest.warns(RuntimeWarning, match="apt-get install liburing-dev"):
        assert id_loader(counting, backend=None).backend == "mmap"
    with raises(RuntimeError, "liburing-dev"):
        id_loader(counting, backend="uring")
