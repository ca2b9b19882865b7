"""Index a folder of Parquet, Arrow, Vortex or JSON Lines files, so that it opens without reading them all.

For a dataset in our format, add missing checksum files (.crc) instead.
"""

import argparse
import dataclasses
import json

from ..errors import printable
from ..formats import native
from ..tools import indexing
from . import opening


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="the folder with the files; all its splits are indexed")
    add("--format", metavar="NAME", help="parquet, arrow, vortex or jsonl, if the folder holds several")
    add("--column", metavar="NAME", help="the column with the tokens, if several could hold them")
    opening.add_mask(add)


def run(args: argparse.Namespace) -> None:
    summaries = indexing.write_index(args.folder, args.format, args.column, args.mask)
    if args.json:
        print(json.dumps({"indexes": [dataclasses.asdict(summary) for summary in summaries]}))
        return
    for summary in summaries:
        if summary.format == native.NAME:
            print(printable(f"Added checksums to {summary.files:,} shard(s). All in {summary.index} now have them."))
            continue
        tokens = "" if summary.tokens is None else f", {summary.tokens:,} tokens in column {summary.column!r}"
        print(
            printable(
                f"Wrote {summary.index}: {summary.files:,} {summary.format} file(s), {summary.rows:,} rows{tokens}"
            )
        )
