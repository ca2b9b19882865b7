"""The code in the README and the docs runs, and their links lead somewhere."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import foreign
import numpy as np
import pytest
from chatting import chat, write_chat_model, write_chat_tokenizer, write_rows
from helpers import needs, pretokenize, write_jsonl
from pages import FENCE, ROOT, code_of

import plast_uring as pu
from plast_uring.cli import main
from plast_uring.dataset import recipe

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
STAND_INS = {"openai-community/gpt2": "bytes", 'device="cuda"': 'device="cpu"', "$SLURM_ARRAY_TASK_ID": "0"}
STAND_INS["HuggingFaceTB/SmolLM2-135M-Instruct"] = "chat-model"
ONLY_PARSED = re.compile(r"--executor ray|plast-uring (bench|demo)|://")  # these have tests of their own
NOT_RUN = re.compile(r"(\S*/)?(pip|docker|git|cd|source|sudo|apt-get|sbatch|torchrun)\b|python3? -m venv")

pytestmark = pytest.mark.filterwarnings("ignore:io_uring is not available")


def blocks(*languages):
    """The Python on a trainer's page is run by the tests of its adapter."""
    pages = [page for page in PAGES if page.parent.name != "trainers" or "python" not in languages]
    found = {f"{page.stem}-{number}": code for page in pages for number, code in enumerate(code_of(page, languages))}
    return pytest.mark.parametrize("code", found.values(), ids=list(found))


def with_stand_ins(code):
    for real, stand_in in STAND_INS.items():
        code = code.replace(real, stand_in)
    return code


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """All that the pages take for granted."""
    root = tmp_path_factory.mktemp("docs")
    write_jsonl(root / "corpus/a.jsonl", [f"text {number} " * 750 for number in range(100)])
    data = pretokenize(root / "corpus", root / "tokens")
    for name in ("mds_data", "megatron_data", "nanogpt_data", "plast_data"):
        (root / name).mkdir()
    for name, split in (("web", "train"), ("code", "val")):
        shutil.copytree(root / "tokens", root / "tokens" / name, ignore=shutil.ignore_patterns("web"))
        shutil.copy(root / "tokens/shard_00000.bin", root / f"nanogpt_data/{split}.bin")
        for suffix in ("bin", "idx"):
            shutil.copy(root / f"tokens/shard_00000.{suffix}", root / f"megatron_data/{name}_text_document.{suffix}")
    data.read(0, data.num_tokens).astype("u4").tofile(root / "plast_data/pretokenized_shard_0.bin")
    foreign.mds(root / "mds_data", [[data.document(number).astype(np.int32) for number in range(10)]])
    assert main(["convert", str(root / "tokens"), str(root / "data"), "--to=parquet"]) == 0
    write_rows(root / "chats.jsonl", [chat("Question", "Answer")])
    write_chat_tokenizer(root / "chat-model")
    (root / "default.json").write_text('{"defaultAction": "SCMP_ACT_ERRNO", "syscalls": []}')
    (root / "examples").symlink_to(ROOT / "examples")
    return root


@pytest.fixture
def workplace(files, code, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work", symlinks=True))
    if re.search(r'pretokenize\b.*[ "]tokens/|convert \S+ tokens/', code):
        shutil.rmtree("tokens")


@blocks("python")
def test_python_runs(code, workplace):
    for library in ("torch", "jax"):
        if library in code:
            needs(library)
    for library in ("datasets", "transformers"):
        if re.search(rf"import .*\b{library}\b", code):
            needs(library)
    if "AutoModel" in code:
        write_chat_model(Path("chat-model"))
    exec(with_stand_ins(code), {})


def save_state(is_mixture):
    data = "tokens"
    if is_mixture:
        data = pu.Mixture({"web": "tokens/web", "code": "tokens/code"}, {"web": 0.7, "code": 0.3})
    with pu.Loader(data, seq_len=2048, batch_size=256, backend="mmap") as loader:
        Path("state.json").write_text(json.dumps(loader.state_dict()))


def only_parse(words):
    class Parsed(Exception):
        pass

    def parse(parser, argv):
        assert parser.parse_known_args(argv)[1] == []
        raise Parsed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse)
        main(words)


def run_command(command):
    """Our commands run. Of what installs or needs a service, the flags or the make target must exist."""
    words = shlex.split(command)
    ours = [at for at, word in enumerate(words) if os.path.basename(word) == "plast-uring"]
    if ours and (ONLY_PARSED.search(command) or NOT_RUN.match(command)):
        only_parse(words[ours[0] + 1 :])
    elif ours:
        if "state.json" in words:
            save_state("web=tokens/web" in words)
        assert main(words[ours[0] + 1 :]) == 0, command
    elif words[0] == "make":
        assert re.search(rf"^\.PHONY:.* {words[1]}( |$)", (ROOT / "Makefile").read_text(), re.MULTILINE), command
    elif not NOT_RUN.match(command):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        subprocess.run(command, shell=True, check=True, env=os.environ | {"PATH": path})


@blocks("sh", "bash")
def test_commands_run(code, workplace):
    for line in with_stand_ins(code).replace("\\\n", " ").splitlines():
        for command in re.sub(r"(^|\s)#.*", "", line).split("&&"):
            if command.strip():
                run_command(command.strip())


@blocks("toml")
def test_a_config_file_is_taken(code, tmp_path):
    (tmp_path / "config.toml").write_text(code)
    if "[sources." in code:
        assert recipe.read(tmp_path / "config.toml").sources
    else:
        assert pu.Config(file=tmp_path / "config.toml") != pu.Config()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_code_escapes_these_tests_and_extras_exist(page):
    languages = {language for language, _ in FENCE.findall(page.read_text())}
    assert languages <= {"python", "sh", "bash", "toml", "json", "dockerfile", "mermaid", "text", ""}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for named in re.findall(r"""['" ]\.\[([\w,]+)\]""", page.read_text()):
        assert set(named.split(",")) <= set(extras)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = FENCE.sub("", page.read_text())
    for path, anchor in re.findall(r"""(?:\]\(|src=")(?!https?:)([^)#"]*)#?([^)"]*)[)"]""", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
