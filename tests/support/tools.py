"""For the tests of formats, inspect, verify and convert."""

import dataclasses
import json

from helpers import FIXTURES

from plast_uring.cli import main

EXPECTED = {path.parent.name: json.loads(path.read_text()) for path in sorted(FIXTURES.glob("*/expected.json"))}
TOKEN_FIXTURES = [name for name, expected in EXPECTED.items() if expected["kind"] == "tokens"]
TEXT_FIXTURES = [name for name, expected in EXPECTED.items() if expected["kind"] == "text"]


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def fixture_arguments(name):
    return [FIXTURES / name / "data", *flags(EXPECTED[name]["open_hints"])]


def output(capsys, *args, status=0):
    found = main(list(map(str, args)))
    captured = capsys.readouterr()
    assert found == status, captured.err
    return captured.out


def result(capsys, *args, status=0):
    return json.loads(output(capsys, *args, "--json", status=status))


def error(capsys, *args):
    assert main(list(map(str, args))) == 1
    return capsys.readouterr().err


def small_ring(config):
    """Most of the time of a short-lived loader goes into clearing the huge pages of its ring."""
    return dataclasses.replace(config, ring_size="256KiB")


def overwrite(path, content):
    """Like `write_bytes`, after whose truncation to nothing ext4 writes the file to disk."""
    with open(path, "r+b") as file:
        file.write(content)
        file.truncate()


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    overwrite(path, content)
