"""Jobs that are stopped, shared out, appended to or shuffled. Each must end with the bytes of a plain run."""

import gzip
import json
import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chatting import chat, write_chat_tokenizer, write_rows
from helpers import contents, pretokenize, raises, run_python, texts_of, write_jsonl
from inline import inline_jobs  # noqa: F401
from word_tokenizer import write_tokenizer

import plast_uring as pu
from plast_uring.cli import main
from plast_uring.files import durable, publish
from plast_uring.prepare import dispatcher, shuffle, tasks, units
from plast_uring.text import corpus

# Ends the process, with no clean-up, before its N-th rename. Every step that counts is one.
KILLED = """
    import json, os, pathlib, sys, helpers, inline
    inline.job.Pool, os.fsync = inline.InlinePool, int
    left, replace = iter(range(int(sys.argv[3]))), pathlib.Path.replace
    pathlib.Path.replace = lambda a, b: os._exit(9) if a.exists() and next(left, None) is None else replace(a, b)
    helpers.pretokenize(sys.argv[1], sys.argv[2], **json.loads(sys.argv[4]))
"""


def kill(inputs, out, renames, **options):
    done = run_python(KILLED, inputs, out, renames, json.dumps(options), forked=True)
    assert done.returncode in (0, 9) and not done.stderr
    return done.returncode == 9


def command(capsys, *args):
    assert main(["pretokenize", *map(str, args), "--tokenizer", "bytes", "--no-progress", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def inodes(folder):
    return {path.stat().st_ino for path in folder.glob("*.bin")}


def report(out):
    return [(row["file"], row["row"]) for row in map(json.loads, (out / "bad_rows.jsonl").read_text().splitlines())]


@pytest.fixture
def copy(tmp_path, mixed):
    return shutil.copytree(mixed.folder, tmp_path / "corpus")


class TestResume:
    def test_a_kill_at_any_step_loses_no_finished_unit(self, tmp_path, capsys):
        texts = [f"{i} " + "x" * 1000 for i in range(1500)]
        path = write_jsonl(tmp_path / "a.jsonl", texts)
        pretokenize(path, tmp_path / "clean")
        kept = []
        while kill(path, out := tmp_path / str(len(kept)), len(kept)):
            with raises(ValueError, "unfinished"):
                pu.open_dataset(out)
            kept.append(sum(shard.stat().st_size for shard in out.rglob("*.done")) > 0)
            summary = command(capsys, path, "--out", out)
            assert contents(out) == contents(tmp_path / "clean") and not (out / ".unfinished").exists()
            assert (summary["new_tokens"] < summary["tokens"]) == kept[-1]
        assert kept == [False] * 2 + [True] * 12

    @pytest.mark.parametrize("options", [{}, {"overwrite": True}])
    def test_it_goes_on_again_and_again(self, tmp_path, mixed, options):
        out, seen = tmp_path / "out", set()
        for _ in range(2):
            assert kill(mixed.folder, out, 4, **options)
            names = [name for path in out.glob(".unfinished/*.done") for name in json.loads(path.read_text())["files"]]
            now = {(out / ".unfinished" / name).stat().st_ino for name in names if name.endswith(".bin")}
            assert seen < now
            seen = now
        pretokenize(mixed.folder, out, **options)
        assert contents(out) == mixed.bytes and seen < inodes(out)

    @pytest.mark.parametrize("renames", [4, 5, 6])
    def test_the_moves_that_release_0_1_has_begun_are_completed(self, tmp_path, renames):
        old, new = write_jsonl(tmp_path / "old.jsonl", ["a", None, "b"]), write_jsonl(tmp_path / "new.jsonl", ["c"])
        pretokenize(old, out := tmp_path / "out", shard_size=4, on_error="skip")
        before = {path: path.read_bytes() for path in out.iterdir() if path.suffix not in (".crc", ".origins")}
        assert kill(new, out, renames, overwrite=True)
        moves = json.loads((path := out / ".unfinished/moves.json").read_text())["moves"]
        del moves["manifest.json"]
        path.write_text(json.dumps({"replaces": True, "moves": moves}))
        for path, content in before.items() if renames == 4 else ():  # as before its first removal
            path.write_bytes(content)
        pretokenize(new, out)
        pretokenize(new, tmp_path / "clean")
        assert contents(out) == contents(tmp_path / "clean")

    @pytest.mark.parametrize("renames", [2, 5])
    def test_loss_masks_outlast_a_kill(self, tmp_path, renames):
        path = write_rows(tmp_path / "a.jsonl", [chat(f"Q{n}", f"A{n}") for n in range(40)])
        options = {"tokenizer": str(write_chat_tokenizer(tmp_path / "model")), "chat": True, "shard_size": 1000}
        assert kill(path, tmp_path / "out", renames, **options)
        for name in ("out", "clean"):
            pretokenize(path, tmp_path / name, **options)
        assert (
            contents(tmp_path / "out") == contents(tmp_path / "clean") and (tmp_path / "out/shard_00001.mask").exists()
        )

    def test_damaged_work_is_done_again(self, tmp_path, mixed):
        assert kill(mixed.folder, tmp_path, 6)
        first, second, third, *_ = tmp_path.glob(".unfinished/*.done")
        first.write_bytes(b"")
        os.truncate(next(second.parent.glob(f"{second.stem}.*.bin")), 10)
        next(third.parent.glob(f"{third.stem}.*.idx")).unlink()
        pretokenize(mixed.folder, tmp_path)
        assert contents(tmp_path) == mixed.bytes

    def test_a_full_disk(self, tmp_path, capsys):
        write_jsonl(tmp_path / "in/1.jsonl", ["a" * 400_000])
        write_jsonl(tmp_path / "in/2.jsonl", ["b" * 900_000])
        code = """
            import sys, resource, helpers
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
            with helpers.raises(OSError, "cannot write", ".bin", "File too large"):
                helpers.pretokenize(sys.argv[1], sys.argv[2], workers=1)
        """
        done = run_python(code, tmp_path / "in", tmp_path / "out", forked=True)
        assert (done.returncode, done.stderr) == (0, "") and len(list(tmp_path.glob("out/.unfinished/*.bin"))) == 1
        assert command(capsys, tmp_path / "in", "--out", tmp_path / "out")["new_tokens"] == 900_001
        pretokenize(tmp_path / "in", tmp_path / "clean")
        assert contents(tmp_path / "out") == contents(tmp_path / "clean")

    def test_a_change_is_refused_by_name(self, tmp_path, copy, mixed):
        out = tmp_path / "out"
        assert kill(copy, out, 4)
        changes = {"eos": None, "bos": 1, "dtype": "uint32", "shard_size": 99, "shuffle_documents": 1}
        for name, value in (changes | {"encoding": "latin1", "tokenizer": write_tokenizer(tmp_path / "t")}).items():
            with raises(FileExistsError, "unfinished work", f"another {name}", "overwrite"):
                pretokenize(copy, out, **{name: value})
        files = sorted(copy.iterdir())
        for inputs, words in [
            (files[1:], "1.jsonl is gone"),
            (files[::-1], "4.csv has another place"),
            ([*files, write_jsonl(tmp_path / "5.jsonl", ["a"])], "5.jsonl is new"),
        ]:
            with raises(FileExistsError, words):
                pretokenize(inputs, out)
        for path, content, words in [
            (files[3], b"text\nother\n", "4.csv has changed from"),
            (files[3], files[3].read_bytes().replace(b"last", b"LAST"), "4.csv has changed."),
            (files[0], files[0].read_bytes().replace(b'"20 ', b'"21 '), "1.jsonl was modified"),
        ]:
            path.write_bytes(content)
            with raises(FileExistsError, words):
                pretokenize(copy, out)
            shutil.copy2(mixed.folder / path.name, path)
        assert texts_of(pretokenize(copy, out, eos=256, dtype="uint32", overwrite=True)) == mixed.texts

    @pytest.mark.parametrize("remedy", ["mend", "skip"])
    def test_what_the_message_for_a_bad_row_advises_keeps_the_work(self, tmp_path, copy, mixed, capsys, remedy):
        with open(copy / "4.csv", "a") as file:
            file.write("one,two\n")
        with raises(ValueError, "4.csv, line 3", "Put quotes", "--on-error skip"):
            pretokenize(copy, tmp_path / "out")
        if remedy == "mend":
            shutil.copy(mixed.folder / "4.csv", copy)
        summary = command(capsys, copy, "--out", tmp_path / "out", *["--on-error", "skip"] * (remedy == "skip"))
        assert summary["new_tokens"] < summary["tokens"] / 4
        assert texts_of(pu.open_dataset(tmp_path / "out")) == mixed.texts
        assert remedy == "skip" or contents(tmp_path / "out") == mixed.bytes

    def test_data_is_flushed_before_anything_names_it(self, tmp_path, mixed, monkeypatch):
        flushed, fsync, write_whole = set(), os.fsync, durable.write_whole

        def checked(path, parts, **options):
            if path.suffix == ".done":
                assert {(path.parent / name).stat().st_ino for name in json.loads(parts[0])["files"]} <= flushed
            write_whole(path, parts, **options)

        monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), flushed.add(os.fstat(file).st_ino)))
        monkeypatch.setattr(durable, "write_whole", checked)
        pretokenize(mixed.folder, tmp_path)
        assert {path.stat().st_ino for path in (tmp_path, *tmp_path.iterdir())} <= flushed


def test_skipped_rows_are_counted_and_listed(tmp_path, capsys):
    texts = [None if i % 700 == 5 else f"{i} " + "x" * 1000 for i in range(2500)]
    content = write_jsonl(tmp_path / "in/a/1.jsonl", texts).read_bytes()
    (tmp_path / "in/b.jsonl.gz").write_bytes(gzip.compress(content, 1))
    pq.write_table(pa.table({"text": texts}), tmp_path / "in/c.parquet")
    summary = command(capsys, tmp_path / "in", "--out", out := tmp_path / "out", "--on-error", "skip")
    assert (summary["bad_rows"], summary["report"]) == (12, str(out / "bad_rows.jsonl"))
    assert report(out) == [(n, row) for n in ("a/1.jsonl", "b.jsonl.gz", "c.parquet") for row in (6, 706, 1406, 2106)]
    assert texts_of(pu.open_dataset(out)) == list(filter(None, texts)) * 3
    with raises(FileExistsError, "12 bad row"):
        pretokenize(tmp_path / "in", out)
    with raises(ValueError, "no text", "1 bad rows", "null"):
        pretokenize(write_jsonl(tmp_path / "bad.jsonl", [None]), tmp_path / "none", on_error="skip")
    pretokenize(write_jsonl(tmp_path / "good.jsonl", ["a"]), out, overwrite=True)
    assert not (out / "bad_rows.jsonl").exists()


class TestAppend:
    def test_it_adds_what_is_new_and_leaves_the_shards_alone(self, tmp_path):
        folder, out = tmp_path / "in", tmp_path / "out"
        write_jsonl(folder / "5.jsonl", ["a", None, ""])
        pretokenize(folder, out, append=True, dtype="uint32", on_error="skip")
        before = {path: path.stat() for path in out.glob("shard*")}
        write_jsonl(folder / "0/5.jsonl", ["", "b", None])
        for _ in range(2):
            assert texts_of(pretokenize(folder, out, append=True, on_error="skip")) == ["a", "b"]
        assert texts_of(pretokenize(iter(["c"]), out, append=True)) == ["a", "b", "c"]
        assert all((p.stat().st_ino, p.stat().st_mtime_ns) == (s.st_ino, s.st_mtime_ns) for p, s in before.items())
        content = json.loads((out / "manifest.json").read_text())
        assert [content[key] for key in ("dtype", "empty_documents", "bad_rows")] == ["uint32", 2, 2]
        assert report(out) == [("5.jsonl", 2), ("5.jsonl", 3)]

    def test_what_does_not_fit_is_refused(self, tmp_path):
        pretokenize(old := write_jsonl(tmp_path / "a.jsonl", ["a"]), tmp_path / "out")
        before, new = contents(tmp_path / "out"), write_jsonl(tmp_path / "b.jsonl", ["b"])
        for name, value in {"tokenizer": write_tokenizer(tmp_path / "t"), "eos": None, "dtype": "uint32"}.items():
            with raises(ValueError, "cannot append", f"another {name}"):
                pretokenize(new, tmp_path / "out", append=True, **{name: value})
        with raises(ValueError, "a.jsonl", "twice"):
            pretokenize(write_jsonl(old, ["a", "more"]), tmp_path / "out", append=True)
        assert contents(tmp_path / "out") == before

    @pytest.mark.parametrize("renames", [2, 5, 6])
    def test_a_kill_leaves_the_old_dataset_whole(self, tmp_path, renames):
        old, new = (write_jsonl(tmp_path / f"{name}.jsonl", [name]) for name in "ab")
        pretokenize(old, tmp_path / "out")
        assert kill(new, tmp_path / "out", renames, append=True)
        assert texts_of(pu.open_dataset(tmp_path / "out")) == ["a"]
        assert texts_of(pretokenize(new, tmp_path / "out", append=True)) == ["a", "b"]


class TestParts:
    @pytest.mark.parametrize("count", [2, 7])
    def test_in_any_order_they_make_the_same_bytes_and_do_nothing_twice(self, tmp_path, mixed, capsys, count):
        order = random.Random(0).sample(range(count), count)
        summaries = [command(capsys, mixed.folder, "--out", tmp_path, "--task", f"{i}/{count}") for i in order]
        assert contents(tmp_path) == mixed.bytes
        assert [summary["complete"] for summary in summaries] == [False] * (count - 1) + [True]
        made = [summary["new_tokens"] for summary in summaries]
        assert sum(made) == summaries[-1]["tokens"] and max(made) < 2 * sum(made) / count
        assert texts_of(pretokenize(mixed.folder, tmp_path, task=(0, count), overwrite=True)) == mixed.texts
        assert not (tmp_path / ".unfinished").exists()

    def test_side_by_side(self, tmp_path, mixed):
        base = [sys.executable, "-m", "plast_uring", "pretokenize", mixed.folder, "--out", tmp_path / "out"]
        flags = ["--tokenizer", "bytes", "--no-progress", "--workers", "1", "--overwrite", "--task"]
        parts = [subprocess.Popen([*base, *flags, f"{i}/3"], stdout=subprocess.DEVNULL) for i in range(3)]
        assert [part.wait() for part in parts] == [0] * 3
        assert contents(tmp_path / "out") == mixed.bytes

    def test_a_part_of_another_job_is_refused_and_a_plain_run_does_the_rest(self, tmp_path, mixed):
        assert pretokenize(mixed.folder, tmp_path, task="1/2") is None
        with raises(ValueError, "unfinished"):
            pu.open_dataset(tmp_path)
        with raises(FileExistsError, "another eos"):
            pretokenize(mixed.folder, tmp_path, task="0/2", eos=None)
        with publish.LocalDestination(tmp_path).claim(1):
            for options in ({}, {"task": "1/2"}, {"task": "0/2", "eos": None, "overwrite": True}):
                with raises(FileExistsError, "another job"):
                    pretokenize(mixed.folder, tmp_path, **options)
        pretokenize(mixed.folder, tmp_path)
        assert contents(tmp_path) == mixed.bytes


@pytest.mark.parametrize(("files", "sharing"), [(1, 4), (40, 1)])
def test_workers_share_a_compressed_file_only_when_there_is_no_other(tmp_path, files, sharing):
    file = corpus.examine(str(write_jsonl(tmp_path / "a.jsonl", ["a"])), corpus.Reading())
    source = dispatcher.Dispatcher([units.Series(None, str(i), file, 1) for i in range(files)], {})
    taken = [source.take(worker) for worker in range(4)]
    assert sum(unit.name.startswith("0-") for unit in taken) == sharing
    source.done(tasks.Result(taken[0].name, {}, 1, at_end=False, fraction=0.1))
    assert source.take(0).name == f"0-{sharing}"


class TestShuffle:
    def test_the_order_depends_on_the_seed_alone(self, tmp_path, mixed):
        order = np.argsort(shuffle.keys(7, 0, len(mixed.texts)))
        for name, inputs, options in [
            ("one", mixed.folder, {"workers": 1}),
            ("three", mixed.folder, {"workers": 3}),
            ("rows", iter(mixed.texts), {"shard_size": "1MB"}),
        ]:
            assert texts_of(pretokenize(inputs, tmp_path / name, shuffle_documents=7, **options)) == [
                mixed.texts[i] for i in order
            ]
        assert contents(tmp_path / "one") == contents(tmp_path / "three")
        assert 1 < len(inodes(tmp_path / "one")) < len(inodes(tmp_path / "rows"))

    def test_the_keys_are_pinned_and_look_random(self):
        assert np.argsort(shuffle.keys(0, 0, 8)).tolist() == [2, 0, 6, 5, 3, 4, 1, 7]
        orders = [np.arange(100_000), *(np.argsort(shuffle.keys(seed, 0, 100_000)) for seed in (0, 1))]
        assert np.abs(np.corrcoef([*orders, np.roll(orders[1], 1)]) - np.eye(4)).max() < 0.02

    def test_it_resumes_in_each_pass(self, tmp_path, mixed):
        pretokenize(mixed.folder, tmp_path / "clean", shuffle_documents=0)
        stages = set()
        while kill(mixed.folder, tmp_path / "out", 7, shuffle_documents=0):
            stages |= {
                "gather" if "bucket" in path.name else path.name[:5] for path in tmp_path.glob("out/.unfinished/*.done")
            }
        assert {"deal-", "gather"} <= stages and contents(tmp_path / "out") == contents(tmp_path / "clean")

    def test_lost_files_of_a_pass_are_made_again(self, tmp_path, mixed):
        def fail(*args):
            raise KeyboardInterrupt

        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(shuffle, "gathers", fail)
            pretokenize(mixed.folder, tmp_path, shuffle_documents=0)
        assert not list(tmp_path.glob(".unfinished/*.bin"))
        next(tmp_path.glob(".unfinished/*.dealt")).unlink()
        with raises(ValueError, "has lost temporary files", "again"):
            pretokenize(mixed.folder, tmp_path, shuffle_documents=0)
        order = np.argsort(shuffle.keys(0, 0, len(mixed.texts)))
        assert texts_of(pretokenize(mixed.folder, tmp_path, shuffle_documents=0)) == [mixed.texts[i] for i in order]


class TestIterables:
    def test_strings_and_rows(self, tmp_path, mixed):
        assert texts_of(pretokenize(iter(mixed.texts), tmp_path / "strings", workers=1)) == mixed.texts
        pretokenize(({"a": {"b": text}} for text in mixed.texts), tmp_path / "rows", text_column="a.b", workers=3)
        assert sorted(contents(tmp_path / "strings").items())[1:] == sorted(contents(tmp_path / "rows").items())[1:]
        with raises(FileExistsError, "iterable"):
            pretokenize(iter(["other"]), tmp_path / "strings")

    def test_bad_rows(self, tmp_path):
        rows = ["a", None, "\ud800", {"text": 5}, {"Text": "b"}]
        with raises(ValueError, "the iterable, row 2"):
            pretokenize(iter(rows), tmp_path)
        assert texts_of(pretokenize(iter(rows), tmp_path, on_error="skip")) == ["a", "b"]
        assert report(tmp_path) == [("the iterable", row) for row in (2, 3, 4)]

    def test_its_own_error_passes_through_and_leaves_nothing(self, tmp_path, mixed):
        with pytest.raises(ZeroDivisionError):
            pretokenize((text or 1 / 0 for text in [*mixed.texts, ""]), tmp_path / "out")
        assert not (tmp_path / "out").exists()

    def test_a_mistyped_path_in_a_list_is_named_before_the_hint_on_texts(self, tmp_path):
        with pytest.raises(FileNotFoundError, match=r"^cannot open .*corpsu.*iter\(documents\)"):
            pretokenize([tmp_path / "corpsu"], tmp_path / "out")

    def test_what_is_easily_mistaken_for_documents(self, tmp_path, mixed):
        for inputs, builtin, words in [
            ({"train": ["a"]}, TypeError, "one split"),
            (mixed.folder.glob("*"), ValueError, "paths in a list"),
            (["a document"], FileNotFoundError, "iter(documents)"),
            (["a long one " * 1000], FileNotFoundError, "iter(documents)"),
            (["", "a document"], ValueError, "iter(documents)"),
            (["/dev/null/ or so"], FileNotFoundError, "iter(documents)"),
            (iter([]), ValueError, "no text"),
        ]:
            with raises(builtin, words):
                pretokenize(inputs, tmp_path)
        with raises(ValueError, "locally"):
            pretokenize(iter(["a"]), tmp_path, task="0/2")
