"""Tokenize a corpus into shards."""

import argparse
import dataclasses
import json

from ..prepare import job, options
from ..text import corpus, plain
from ..tokenizer import SPECIAL_TOKENS
from ..tokenizer.chat.options import TRAIN_ON, Chat
from . import opening


def _marker(text: str) -> int | str | None:
    return None if text.lower() == "none" else int(text) if text.isascii() and text.isdecimal() else text


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, a folder, a glob or a URL")
    add("--out", required=True, metavar="DIR", help="the folder or URL for the dataset")
    add("--tokenizer", required=True, metavar="NAME", help="a Hub name, a tokenizer.json or its folder, or bytes")
    add("--split", metavar="NAME", help="such as train, where a folder or glob has several")
    add("--text-column", metavar="NAME", help="default: text, else the only column with strings")
    add("--text-format", choices=corpus.TEXT_FORMATS, help="where a file's content and name do not tell")
    add("--document-per", choices=plain.DOCUMENT_PER, default="file", help="in plain text (default: file)")
    add("--separator", metavar="LINE", help="in plain text, a line that parts documents, such as '<|endoftext|>'")
    add("--encoding", metavar="NAME", help="of text files that are not Unicode, such as cp1252")
    add("--eos", type=_marker, default="auto", metavar="TOKEN", help="a token, an id, none or auto (the default)")
    add("--bos", type=_marker, default="auto", metavar="TOKEN", help="likewise; auto follows the tokenizer")
    add("--special-tokens", choices=SPECIAL_TOKENS, default="text", help="parse gives text that spells one its id")
    add("--chat", action="store_true", help="rows are conversations; each of the next three flags implies it")
    add("--chat-template", metavar="FILE", help="a Jinja file or text, or a name (default: the tokenizer's own)")
    add("--train-on", choices=TRAIN_ON, help="the tokens of a conversation that get loss (default: answers)")
    add("--chat-variables", type=opening.json_object, metavar="JSON", help="for the template")
    add("--dtype", choices=("uint16", "uint32"), help="default: the narrowest that fits")
    add("--shard-size", default="2GiB", metavar="SIZE", help="the upper limit of a shard (default: 2GiB)")
    add("--workers", type=int, metavar="N", help="processes (default: one for each usable core)")
    add("--overwrite", action="store_true", help="replace the dataset in DIR")
    add("--append", action="store_true", help="add the inputs that the dataset in DIR does not have yet")
    add("--on-error", choices=options.ON_ERROR, default="raise", help="skip lists bad rows in DIR/bad_rows.jsonl")
    add("--shuffle-documents", type=int, metavar="SEED", help="shuffle whole documents across the corpus")
    add("--executor", choices=options.EXECUTORS, help="where the workers run (default: local)")
    add("--task", metavar="I/N", help="run part I, from 0, of N: for a Slurm array")
    opening.add_storage_options(add)
    add("--no-progress", dest="progress", action="store_false", help="show no progress bar")


def run(args: argparse.Namespace) -> None:
    given = {"template": args.chat_template, "train_on": args.train_on, "variables": args.chat_variables}
    given = {name: value for name, value in given.items() if value is not None}
    chat = Chat(**given) if args.chat or given else None
    summary = job.run(args.inputs, args.out, options.check(vars(args) | {"chat": chat}))
    print(json.dumps(dataclasses.asdict(summary)) if args.json else summary)
