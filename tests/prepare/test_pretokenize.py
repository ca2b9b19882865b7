"""Whole jobs: their bytes, their folder, and their worker processes."""

import fcntl
import gzip
import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import contents, pretokenize, python_command, raises, texts_of, write_jsonl
from inline import inline_jobs  # noqa: F401

import plast_uring as pu
from plast_uring.prepare import units


@pytest.fixture(scope="module")
def texts():
    rng = random.Random(0)
    return [f"{i} é\n" + rng.randbytes(rng.randrange(1, 2000)).hex() for i in range(3000)]


@pytest.fixture
def small(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", ["one", "two"])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.jsonl.gz"])
def test_one_file_is_shared_out_and_the_bytes_do_not_depend_on_workers(tmp_path, texts, name):
    path = tmp_path / name
    pq.write_table(pa.table({"text": texts}), path) if name == "a.parquet" else write_jsonl(path, texts)
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    for workers in (1, 3):
        assert texts_of(pretokenize(path, tmp_path / str(workers), workers=workers, shard_size="1.5MiB")) == texts
    assert len(list(tmp_path.glob("1/*.bin"))) >= 11  # six units, which have two shards unless they are short
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    assert max(shard.stat().st_size for shard in tmp_path.glob("1/*.bin")) <= 1.5 * 2**20


def test_small_files_share_a_shard(tmp_path):
    for i in range(50):
        write_jsonl(tmp_path / f"in/{i}.jsonl", [str(i)])
    assert texts_of(pretokenize(tmp_path / "in", tmp_path / "out")) == [str(i) for i in range(50)]
    assert len(list(tmp_path.glob("out/*.bin"))) == 1


def test_the_unit_grows_slowly_with_the_corpus():
    assert [units.unit_bytes(size) >> 20 for size in (0, 2**20, 2**30, 2**40, 2**50)] == [1, 1, 16, 512, 4096]


def test_shards_are_filled_and_a_long_document_gets_its_own(tmp_path):
    texts = ["a" * 4, "b" * 4, "c", "d" * 20_000_000, "e", "f" * 8]
    assert texts_of(pretokenize(write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "out", shard_size=20)) == texts
    assert [shard.stat().st_size // 2 for shard in sorted(tmp_path.glob("out/*.bin"))] == [10, 2, 20_000_001, 2, 9]


class TestTheOutputFolder:
    def test_a_finished_job_does_nothing_again(self, tmp_path, small):
        def stamps():
            return {path: path.stat().st_mtime_ns for path in (tmp_path / "out", *(tmp_path / "out").iterdir())}

        pretokenize(small, tmp_path / "out")
        before = stamps()
        moved = write_jsonl(tmp_path / "elsewhere/in.jsonl", ["one", "two"])
        assert texts_of(pretokenize(moved, tmp_path / "out", workers=5)) == ["one", "two"]
        assert stamps() == before

    @pytest.mark.parametrize("change", [{"eos": None}, {"bos": 1}, {"dtype": "uint32"}, {"shard_size": 99}, {}])
    def test_another_job_needs_overwrite(self, tmp_path, small, change):
        pretokenize(small, tmp_path / "out")
        before = contents(tmp_path / "out")
        if not change:
            write_jsonl(small, ["one", "TWO"])
        with raises(FileExistsError, "out", "overwrite", *(change or ["inputs"])):
            pretokenize(small, tmp_path / "out", **change)
        assert contents(tmp_path / "out") == before

    def test_an_edit_between_the_sampled_windows_is_noticed(self, tmp_path, texts):
        path = write_jsonl(tmp_path / "a.jsonl", texts)
        pretokenize(path, tmp_path / "out")
        write_jsonl(path, [*texts[:100], texts[100][:-1] + "X", *texts[101:]])
        with raises(FileExistsError, "a.jsonl was modified"):
            pretokenize(path, tmp_path / "out")

    @pytest.mark.parametrize("name", ["train.bin", "manifest.json", "shard_00000.idx"])
    def test_other_peoples_data_is_left_alone(self, tmp_path, small, name):
        (tmp_path / name).write_bytes(b"precious")
        before = contents(tmp_path)
        with raises(FileExistsError, name):
            pretokenize(small, tmp_path)
        assert contents(tmp_path) == before

    def test_overwrite_replaces_the_dataset_and_nothing_else(self, tmp_path, small):
        pretokenize(write_jsonl(tmp_path / "old.jsonl", ["a", "b", "c"]), tmp_path / "out", shard_size=1)
        (tmp_path / "out/notes.txt").write_bytes(b"mine")
        pretokenize(small, tmp_path / "out", overwrite=True)
        pretokenize(small, tmp_path / "clean")
        assert contents(tmp_path / "out") == contents(tmp_path / "clean") | {"notes.txt": b"mine"}

    def test_a_failed_job_leaves_the_old_dataset_whole(self, tmp_path, small, texts):
        bad = write_jsonl(tmp_path / "bad.jsonl", [*texts, None])
        pretokenize(small, tmp_path / "out")
        before = contents(tmp_path / "out")
        for out in ("out", "new"):
            with raises(ValueError, "bad.jsonl, line 3001"):
                pretokenize(bad, tmp_path / out, overwrite=True)
        assert before.items() <= contents(tmp_path / "out").items()
        assert texts_of(pu.open_dataset(tmp_path / "out")) == ["one", "two"]
        with raises(ValueError, "line 1"):
            pretokenize(write_jsonl(bad, [None]), tmp_path / "none")
        assert not (tmp_path / "none").exists()

    def test_two_jobs_cannot_share_it(self, tmp_path, small):
        (tmp_path / "out/.unfinished").mkdir(parents=True)
        with open(tmp_path / "out/.unfinished/lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with raises(FileExistsError, "another job"):
                pretokenize(small, tmp_path / "out", overwrite=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workers": 0}, "workers"),
        ({"shard_size": "big"}, "shard_size"),
        ({"dtype": "int8"}, "dtype"),
        ({"text_column": 1}, "text_column"),
        ({"on_error": "ignore"}, "on_error"),
        ({"encoding": "base64"}, "encoding"),
        ({"document_per": "lines"}, "Did you mean 'line'"),
        ({"executor": "slurm"}, "executor"),
        ({"task": "2/2"}, "count from 0"),
        ({"task": "1"}, "'0/8'"),
        ({"shuffle_documents": True}, "shuffle_documents"),
        ({"shuffle_documents": 0, "append": True}, "cannot be used with append"),
        ({"shuffle_documents": 0, "task": "0/2"}, "cannot be used with task"),
        ({"overwrite": True, "append": True}, "cannot be used together"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, small, options, words):
    with raises(ValueError, words):
        pretokenize(small, tmp_path / "out", **options)


def test_no_text_and_no_place_for_the_output(tmp_path, small):
    with raises(ValueError, "no text", "2 empty"):
        pretokenize(write_jsonl(tmp_path / "empty.jsonl", ["", ""]), tmp_path / "out")
    with raises(OSError, small):
        pretokenize(small, small)


@pytest.mark.parametrize("how", ["script", "stdin"])
def test_it_needs_no_main_guard_and_no_script_file(tmp_path, texts, how):
    write_jsonl(tmp_path / "a.jsonl", texts)
    call = "pu.pretokenize('a.jsonl', 'out', tokenizer='bytes', workers=2)"
    code = f"import plast_uring as pu\nprint('once')\nprint({call}.num_documents)"
    (tmp_path / "script.py").write_text(code)
    command = [sys.executable, "script.py" if how == "script" else "-"]
    done = subprocess.run(command, input=code, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "once\n3000\n"
    assert "100%" in done.stderr and "3,000 document(s) from 1 file(s)" in done.stderr


@pytest.fixture
def paused_job(tmp_path, texts):
    """The command as it waits for its two workers, which were stopped before they got their units."""
    code = """
        import os, signal, sys, plast_uring.cli
        from plast_uring.prepare import pool

        def give(worker, task, give=pool._Worker.give):
            os.kill(worker.process.pid, signal.SIGSTOP)
            give(worker, task)
            print(worker.process.pid, flush=True)

        pool._Worker.give = give
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.exit(plast_uring.cli.main())
    """
    flags = ["--out", tmp_path / "out", "--tokenizer", "bytes", "--workers", 2, "--no-progress"]
    command = python_command(code, "pretokenize", write_jsonl(tmp_path / "a.jsonl", texts), *flags)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0) as job:
        yield job, [int(job.stdout.readline()) for _ in range(2)]
        job.kill()


def test_ctrl_c_ends_the_job_and_its_workers(tmp_path, paused_job):
    job, workers = paused_job
    os.killpg(job.pid, signal.SIGINT)
    assert (job.communicate()[1], job.returncode) == ("plast-uring: interrupted\n", 130)
    assert not any(Path(f"/proc/{pid}").exists() for pid in workers) and not (tmp_path / "out").exists()


def test_a_killed_worker_fails_the_job(paused_job):
    job, workers = paused_job
    os.kill(workers[0], signal.SIGKILL)
    message = job.communicate()[1]
    assert job.returncode == 1 and "signal 9" in message and "a.jsonl" in message and message.count("\n") == 1


def test_workers_end_with_a_killed_parent_and_a_rerun_succeeds(tmp_path, paused_job, texts):
    job, workers = paused_job
    job.send_signal(signal.SIGSTOP)  # or it might finish
    for pid in workers:
        os.kill(pid, signal.SIGCONT)
    job.kill()
    assert job.communicate()[1] == ""  # returns once the workers have closed the pipe too
    with raises(ValueError, "unfinished"):
        pu.open_dataset(tmp_path / "out")
    assert texts_of(pretokenize(tmp_path / "a.jsonl", tmp_path / "out")) == texts
    assert json.loads((tmp_path / "out/manifest.json").read_text())["documents"] == 3000
