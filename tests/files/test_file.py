"""Files and folders stay with their server, whatever else is opened under the same name."""

import pickle
import subprocess
import sys

import fsspec
import pytest

from plast_uring.files import File, Folder, paths, remote


@pytest.fixture
def namesakes(tmp_path):
    """A folder `data` on each of two servers. Each file holds its server's number and its own name."""
    folders = []
    for number in "01":
        (tmp_path / number / "data").mkdir(parents=True)
        for name in ("a.ds", "a.ds.index", f"only-{number}"):
            (tmp_path / number / "data" / name).write_text(number + name)
        server = fsspec.filesystem("dir", path=str(tmp_path / number), target_protocol="file")
        folders.append(Folder.at(remote.Opener(server).address("source", "data")))
    return folders


def test_neighbours_are_on_the_same_server(namesakes):
    assert str(namesakes[0]) == str(namesakes[1])
    assert namesakes[0] != namesakes[1]
    for number, folder in enumerate(namesakes):
        file = folder.file("a.ds")
        assert file.folder == folder
        assert file.sidecar(".index").read() == b"%da.ds.index" % number
        assert file.sidecar(".metadata") is None
        assert [file.folder.has(f"only-{other}") for other in range(2)] == [number == 0, number == 1]
        assert File.at(folder.inside("a.ds")).read() == b"%da.ds" % number


def test_another_process_finds_the_neighbours_too(namesakes):
    code = "import pickle, sys; print(*(f.sidecar('.index').read().decode() for f in pickle.load(sys.stdin.buffer)))"
    files = pickle.dumps([folder.file("a.ds") for folder in namesakes])
    done = subprocess.run([sys.executable, "-c", code], input=files, capture_output=True, check=True)
    assert done.stdout.split() == [b"0a.ds.index", b"1a.ds.index"]


def test_a_url_without_its_server_does_not_pass_for_a_missing_file(namesakes):
    with pytest.raises(AssertionError, match="has lost its server"):
        paths.exists(f"{namesakes[0]}/a.ds")
