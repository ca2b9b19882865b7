"""Seeing which tokens are trained on."""

import json

import masked
import pytest

import plast_uring as pu
from plast_uring.cli import main

WORDS = ["▁Say", "▁<end>", "▁Sure", "▁⟧<b>", "?"]
END = len(WORDS)


@pytest.fixture
def arguments(tmp_path):
    """A question that spells the marker, and an answer with brackets of ours. The decoder drops a first space."""
    model = {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "?"}
    definition = {"version": "1.0", "model": model}
    definition["decoder"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    definition["added_tokens"] = [{"id": END, "content": "<end>", **flags}]
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    ids, mask = [0, 1, END, 2, 3, END], [0, 0, 0, 1, 1, 1]
    masked.write_table(tmp_path / "data", [ids], [mask], suffix="parquet", name="labels", padded=False)
    return ["inspect", str(tmp_path / "data"), "--tokenizer", str(tmp_path / "tokenizer.json")]


def test_a_terminal_marks_trained_tokens_and_real_markers(arguments, capsys):
    for what in (["--document", "0"], ["--step", "0", "--seq-len", "8", "--batch-size", "1"]):
        assert main([*arguments, *what]) == 0
        printed = capsys.readouterr().out
        assert "| Say <end>⟪<end>⟫⟦ Sure \\u27e7<b>⟪<end>⟫⟧\n" in printed and "3 trained on" in printed
    assert main([*arguments, "--seq-len", "4"]) == 0
    printed = capsys.readouterr().out
    assert "3 tokens (50.0%) are trained on" in printed and "1 document(s) are longer than a row" in printed
    assert main([*arguments, "--document", "0", "--mask", "none"]) == 0 and "⟦" not in capsys.readouterr().out


def test_the_page_marks_them_too(arguments, tmp_path):
    assert main([*arguments, "--html", str(tmp_path / "page.html")]) == 0
    marker = '<b class="marker">&lt;end&gt;</b>'
    answer = f"<mark><span> Sure ⟧&lt;b&gt;</span></mark><mark>{marker}</mark>"
    assert f"<span>Say &lt;end&gt;</span>{marker}{answer}" in (tmp_path / "page.html").read_text()


def test_without_a_tokenizer_the_ids_are_marked(arguments):
    piece = pu.Inspector(arguments[1]).document(0)
    assert piece["mask"] == [False] * 3 + [True] * 3
    assert [(span["text"], span["trained"]) for span in piece["spans"]] == [("0 1 5", False), (" 2 3 5", True)]
