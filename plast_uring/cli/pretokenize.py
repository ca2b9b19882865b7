"""Tokenize a corpus into files of token ids (shards). If it is interrupted, run it again to resume."""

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
    add("inputs", nargs="+", metavar="INPUT", help="the corpus: a file, a folder, a glob in quotes, or a URL")
    add("--out", required=True, metavar="DIR", help="the output folder or URL")
    described = "a Hugging Face model name, a tokenizer.json or its folder, or 'bytes'"
    add("--tokenizer", required=True, metavar="NAME", help=described)
    opening.add_storage_options(add)
    add("--no-progress", dest="progress", action="store_false", help="show no progress bar")

    add = parser.add_argument_group("reading the corpus").add_argument
    add("--split", metavar="NAME", help="the split to read, such as train, if there are several")
    add("--text-column", metavar="NAME", help="the column to read (default: 'text', else the only one with strings)")
    add("--text-format", choices=corpus.TEXT_FORMATS, help="the files' format, if it is not detected")
    add("--document-per", choices=plain.DOCUMENT_PER, default="file", help="how to split plain text (default: file)")
    add("--separator", metavar="LINE", help="split plain text at lines that hold only this, such as '<|endoftext|>'")
    add("--encoding", metavar="NAME", help="the encoding of files that are not Unicode, such as cp1252")
    described = "at a row that cannot be read, stop (the default), or skip it and list it in DIR/bad_rows.jsonl"
    add("--on-error", choices=options.ON_ERROR, default="raise", help=described)

    add = parser.add_argument_group("special tokens").add_argument
    described = "each document: a token, an id, or 'none' (default: as the model does)"
    add("--eos", type=_marker, default="auto", metavar="TOKEN", help=f"added after {described}")
    add("--bos", type=_marker, default="auto", metavar="TOKEN", help=f"added before {described}")
    described = (
        "treat '<|endoftext|>' and the like in the corpus as ordinary text (the default), or parse them as tokens"
    )
    add("--special-tokens", choices=SPECIAL_TOKENS, default="text", help=described)

    add = parser.add_argument_group("conversations", "Each of these flags implies --chat.").add_argument
    add(
        "--chat", action="store_true", help="each row is a conversation: apply the chat template, and store a loss mask"
    )
    add("--chat-template", metavar="FILE", help="a Jinja file, Jinja text or a template's name (default: the model's)")
    add("--train-on", choices=TRAIN_ON, help="loss on all answers (the default), on the last one, or on all tokens")
    add("--chat-variables", type=opening.json_object, metavar="JSON", help="variables to pass to the template")

    add = parser.add_argument_group("the output").add_argument
    add("--dtype", choices=("uint16", "uint32"), help="how ids are stored (default: uint16 if they fit)")
    add("--shard-size", default="2GiB", metavar="SIZE", help="the largest size of one file of ids (default: 2GiB)")
    add("--shuffle-documents", type=int, metavar="SEED", help="store the documents in random order")
    add("--overwrite", action="store_true", help="replace an existing dataset in DIR")
    add("--append", action="store_true", help="add the input files that the dataset in DIR does not have yet")

    add = parser.add_argument_group("workers").add_argument
    add("--workers", type=int, metavar="N", help="the number of processes (default: one for each usable core)")
    add("--executor", choices=options.EXECUTORS, help="run the workers here (the default), or on a Ray cluster")
    add("--task", metavar="I/N", help="run only part I of N, counted from 0, as in a Slurm job array")


def run(args: argparse.Namespace) -> None:
    given = {"template": args.chat_template, "train_on": args.train_on, "variables": args.chat_variables}
    given = {name: value for name, value in given.items() if value is not None}
    chat = Chat(**given) if args.chat or given else None
    summary = job.run(args.inputs, args.out, options.check(vars(args) | {"chat": chat}))
    print(json.dumps(dataclasses.asdict(summary)) if args.json else summary)
