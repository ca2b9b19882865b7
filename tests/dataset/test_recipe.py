"""Mixtures from a TOML file, and their plans."""

import json

import numpy as np
import pytest
from helpers import counting_documents, raises, take, write_documents

import plast_uring as pu
from plast_uring.cli import main

SOURCES = """
[sources.web]
path = "tokens/web"
{web}
[sources.math]
path = "tokens/math"
{math}
[sources.bare]
path = "tokens/web/*.bin"
format = "raw"
dtype = "uint16"
{bare}
"""
WEIGHTS = {"web": "weight = 0.7", "math": "weight = 0.3", "bare": "weight = 0"}
LATER = "[[phases]]\nfrom_tokens = '30k'\nweights = { web = 2, math = 3, bare = 5 }\n"


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    (folder / "tokens").mkdir()
    write_documents(folder / "tokens/web", counting_documents([100] * 90))
    write_documents(folder / "tokens/math", counting_documents([100] * 10))

    def write(top="", end="", **lines):
        (folder / "mix.toml").write_text(top + SOURCES.format(**dict.fromkeys(WEIGHTS, "") | lines) + end)
        return folder / "mix.toml"

    return write


def column(plan, key):
    return [own[key] for own in plan.values()]


def test_the_plan_is_what_a_run_takes(write):
    file = write('tokens = "40k"', LATER, **WEIGHTS)
    plan = pu.Mixture.from_file(file).plan(seq_len=10)
    assert column(plan, "tokens") == pytest.approx([21_000 + 2000, 9000 + 3000, 5000], abs=20)
    assert column(plan, "epochs") == pytest.approx([23 / 9, 12, 5 / 9], rel=0.01)
    assert column(plan, "share") == pytest.approx([0.575, 0.3, 0.125], abs=0.001)
    with pu.Loader(file, seq_len=10, batch_size=40, output=["source_ids"], backend="mmap") as loader:
        drawn = np.ravel([batch["source_ids"] for batch in take(loader, 120)])
    assert (10 * np.bincount(drawn[:4000])).tolist() == column(plan, "tokens") and 2 not in drawn[:3000]
    assert np.bincount(drawn[4000:]) == pytest.approx([160, 240, 400], abs=3)  # the last phase goes on


@pytest.mark.parametrize(("line", "sizes"), [("", [9, 1, 9]), ("temperature = 2", [3, 1, 3])])
def test_without_weights_the_shares_follow_the_sizes(write, line, sizes):
    plan = pu.Mixture.from_file(write(line)).plan("1B")
    assert column(plan, "share") == pytest.approx(np.divide(sizes, sum(sizes)), rel=1e-4)


def test_a_cap_scales_a_source_by_one_factor_in_all_phases(write):
    lines = WEIGHTS | {"math": "weight = 0.3\nmax_epochs = 4", "bare": "weight = 0\nmax_epochs = 0.6"}
    mixture = pu.Mixture.from_file(write('tokens = "40k"', LATER, **lines))
    whole, early = mixture.plan(seq_len=1), mixture.plan("30k", 1)
    assert column(whole, "epochs")[1:] == pytest.approx([4, 0.6], rel=0.001)  # the second only once the first is cut
    late = np.subtract(column(whole, "tokens"), column(early, "tokens"))
    factor = early["math"]["tokens"] / early["web"]["tokens"] / (3 / 7)
    assert late[1] / late[0] == pytest.approx(factor * 3 / 2, rel=0.01) and late.sum() == 10_000


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"top": "token = 5"}, ["'token'", "Did you mean 'tokens'"]),
        ({"top": "tokens = '2 trillion'"}, ["tokens in", "'1.8T'"]),
        ({"top": "temperature = 0"}, ["temperature in", "above 0"]),
        ({"top": "temperature = 2", **WEIGHTS}, ["temperature in", "no effect"]),
        ({"web": "weight = 1"}, ["sources.math.weight is missing"]),
        (WEIGHTS | {"math": "weight = '0.3'"}, ["sources.math.weight in", "a number"]),
        (dict.fromkeys(WEIGHTS, "weight = 0"), ["sources.web.weight", "are 0"]),
        ({"math": "wieght = 1"}, ["sources.math", "Did you mean 'weight'"]),
        ({"math": "max_epochs = 1"}, ["sources.math.max_epochs", "tokens ="]),
        ({"top": "tokens = '1M'", **dict.fromkeys(WEIGHTS, "max_epochs = 1")}, ["sources.web.max_epochs", "Raise"]),
        ({"math": "eos = -1"}, ["sources.math in", "eos must be"]),
        ({"end": "[sources.new]\nweight = 1"}, ["sources.new.path is missing"]),
        ({"end": LATER.replace(", bare = 5", "")}, ["phases[0].weights.bare is missing"]),
        ({"end": LATER.replace("math", "maths")}, ["phases[0].weights", "Did you mean 'math'"]),
        ({"end": LATER + LATER}, ["phases[1].from_tokens", "after the one before"]),
        ({"top": "tokens = '30k'", "end": LATER}, ["phases[0].from_tokens", "before the end of the run"]),
        ({"end": LATER.replace("[[phases]]", "[phases]")}, ["[[phases]]"]),
        ({"end": "["}, ["not valid TOML"]),
    ],
)
def test_a_mistake_names_its_key(write, changes, words):
    with raises(ValueError, "mix.toml", *words):
        pu.Mixture.from_file(write(**changes))


def test_a_missing_source_is_named(write):
    with raises(FileNotFoundError, "sources.new in", "nowhere"):
        pu.Mixture.from_file(write(end="[sources.new]\npath = 'nowhere'"))
    with raises(ValueError, "Mixture.from_file"):
        pu.open_dataset(write())


def test_every_command_takes_the_file(write, tmp_path, capsys):
    file = str(write('tokens = "40k"', **WEIGHTS))

    def result(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert result("plan", file, "--seq-len=10") == pu.Mixture.from_file(file).plan(seq_len=10)
    assert column(result("verify", file), "tokens") == [9000, 1000, 9000]
    assert [own["summary"]["tokens"] for own in result("inspect", file).values()] == [9000, 1000, 9000]
    rows = result("inspect", file, "--step=3", "--seq-len=10", "--batch-size=6")["step"]["rows"]
    batch = pu.Loader(file, seq_len=10, batch_size=6, output=["sample_ids", "targets"]).batch_at(3)
    assert [row["sample"] for row in rows] == batch["sample_ids"].tolist()
    result("convert", file, str(tmp_path), "--to=plast")
    assert pu.open_dataset(tmp_path / "math").read(0, 1000).tolist() == list(range(1, 1001))
    assert main(["plan", file, "--tokens=2T"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["web", "70.00%", "1,400,000,002,048", "155555555.78"]
