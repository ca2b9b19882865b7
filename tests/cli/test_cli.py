import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import URING_PROBLEM, contents, needs_uring, pretokenize, run_quietly, write_jsonl
from word_tokenizer import write_tokenizer

import plast_uring as pu
from plast_uring.cli import demo, main
from plast_uring.engine import machine


def run_json(capsys, *args):
    assert main([*map(str, args), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_flags_mirror_the_arguments(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"id": "1", "body": "ab"}\n{"id": "2", "body": ""}\n{"id": "3", "body": "c"}\n')
    flags = "--tokenizer bytes --text-column body --eos none --bos 256 --dtype uint32 --shard-size 12B --workers 1"
    summary = run_json(capsys, "pretokenize", tmp_path / "a.jsonl", "--out", tmp_path / "cli", *flags.split())
    assert [summary[key] for key in ("documents", "empty_documents", "tokens", "shards")] == [2, 1, 5, 2]
    options = dict(text_column="body", eos=None, bos="<eos>", dtype="uint32", shard_size=12)
    pretokenize(tmp_path / "a.jsonl", tmp_path / "python", **options)
    assert contents(tmp_path / "cli") == contents(tmp_path / "python")


@pytest.mark.parametrize(
    "program", [[sys.executable, "-m", "plast_uring"], [Path(sys.executable).parent / "plast-uring"]]
)
def test_a_mistake_gives_one_line_in_which_text_stays_text(tmp_path, program):
    command = [*program, "pretokenize", tmp_path / "no\x1b[31m\nfile", "--out", tmp_path, "--tokenizer", "bytes"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "no\\x1b[31m\\nfile" in done.stderr


def test_the_demo_streams_through_each_backend(capsys):
    result = run_json(capsys, "demo")
    assert result["tokens"] > 10**6 and result["loss"][-1] < 3 < 5.5 < result["loss"][0]
    assert set(result["tokens_per_second"]) - {"gpu"} == {"pretokenize", "mmap"} | (
        set() if URING_PROBLEM else {"uring"}
    )


def test_the_demos_check_can_fail(counting):
    tokens = counting.read(0, counting.num_tokens)
    tokens[5000] += 1
    with pytest.raises(pu.PlastError, match="wrong tokens"):
        demo._check(counting, tokens, backend="mmap")


def test_doctor_reports_each_topic(tmp_path, capsys):
    findings = run_json(capsys, "doctor", tmp_path)
    assert list(findings) == ["io_uring", "O_DIRECT", "memlock", "CuPy", "tokenizers", "fastokens", "config"]
    assert findings["io_uring"]["ok"] == (URING_PROBLEM is None) and list(tmp_path.iterdir()) == []


@needs_uring
def test_doctor_gives_remedies(tmp_path):
    code = """
        import errno, resource, sys, seccomp, plast_uring.cli
        seccomp.block(seccomp.IO_URING_SETUP, seccomp.fail_with(errno.EPERM))
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
        sys.exit(plast_uring.cli.main(["doctor", sys.argv[1]]))
    """
    report = run_quietly(code, tmp_path)
    assert "allow io_uring_setup" in report and "ulimit -l" in report


def test_bench_measures_each_row_and_cleans_up(tmp_path, capsys):
    corpus = write_jsonl(tmp_path / "a.jsonl", ["a b " * 500] * 100)
    tokenizer = write_tokenizer(tmp_path / "t")
    before = contents(tmp_path)
    flags = ["--quick", "--size", "32MiB", "--text-size", "300kB", "--dir", tmp_path, "--tokenizer", tokenizer]
    flags += ["--only=reading", "--only=scaling", "--only=pretokenize"]  # `make bench-quick` runs every group
    rows = run_json(capsys, "bench", corpus, *flags)["rows"]
    expected = {
        "mmap_vs_nanogpt",
        "open",
        "resume",
        "memory_mmap",
        "many_open",
        "many_resume",
        "many_fields",
        "many_peak",
        "pretokenize",
        "pretokenize_parquet",
        "pretokenize_zstd",
    }
    if not URING_PROBLEM and machine.direct_alignment(str(corpus)):
        expected |= {"random_vs_nanogpt", "memory_uring"}
        if shutil.which("fio"):
            expected |= {"random_vs_fio", "sequential_vs_fio", "sequential_stored_vs_fio"}
    assert expected <= set(rows) and all(row["ours"] > 0 and row["baseline"] > 0 for row in rows.values())
    assert contents(tmp_path) == before
