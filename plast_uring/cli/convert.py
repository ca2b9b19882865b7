"""Copy a dataset into another format: ours (which Megatron and nanoGPT read too), Plast's, llm.c's or Parquet."""

import argparse
import dataclasses
import json

from ..dataset import open_dataset
from ..errors import printable
from ..tools.convert import FORMATS, convert
from . import opening


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SRC", help="the dataset to read: a folder, a file, a glob or a URL")
    add("out", metavar="OUT", help="the output folder or URL")
    add("--to", required=True, choices=FORMATS, help="the output format; for Megatron or nanoGPT, use plast_uring")
    add("--out-dtype", metavar="TYPE", help="uint16 or uint32, for plast_uring and llmc (default: uint16 if ids fit)")
    size = parser.add_mutually_exclusive_group().add_argument
    size("--shard-size", default="2GiB", metavar="SIZE", help="the most bytes of tokens in a shard (default: 2GiB)")
    size("--one-file", action="store_true", help="put all tokens in one shard, as nanoGPT needs")
    add("--overwrite", action="store_true", help="replace an existing dataset in OUT")
    opening.configure(parser)


def run(args: argparse.Namespace) -> None:
    summary = convert(
        open_dataset(args.sources, **opening.options(args)),
        args.out,
        args.to,
        out_dtype=args.out_dtype,
        shard_size=None if args.one_file else args.shard_size,
        tokenizer=args.tokenizer,
        overwrite=args.overwrite,
        storage_options=args.storage_options,
    )
    if args.json:
        print(json.dumps(dataclasses.asdict(summary)))
        return
    documents = "" if summary.documents is None else f" of {summary.documents:,} documents"
    shards = f"{summary.shards:,} {summary.format} shard(s)"
    for line in (
        f"Wrote {summary.tokens:,} {summary.dtype} tokens{documents} to {summary.out}: {shards}",
        *summary.notes,
    ):
        print(printable(line))
