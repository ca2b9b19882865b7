"""Read a whole dataset to find damage: wrong sizes, indexes, checksums or ids. Exits with 1 if there is any."""

import argparse
import dataclasses
import json

from ..errors import DataError, printable
from ..tools import verifying
from . import opening


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SRC", help="the dataset: a folder, a file, a glob or a URL")
    add("--vocab-size", type=int, metavar="N", help="check that all ids are below N (default: by the tokenizer)")
    opening.configure(parser)


def run(args: argparse.Namespace) -> None:
    options = opening.options(args)
    report = verifying.verify(args.sources, vocab_size=args.vocab_size, tokenizer=args.tokenizer, **options)
    if args.json:
        print(json.dumps({"ok": not report.problems, **dataclasses.asdict(report)}))
    elif not report.problems:
        print("\n".join(_lines(report)))
    else:
        print("\n".join(map(printable, report.problems)))
    if report.problems:
        raise DataError(f"found {len(report.problems):,} problem(s). The first: {report.problems[0]}")


def _lines(report: verifying.Report) -> list[str]:
    counts = [f"{report.shards:,} {report.format} shard(s)"]
    counts += [f"{report.tokens:,} tokens"] if report.tokens else []
    counts += [f"{report.rows:,} {'documents' if report.tokens else 'rows'}"] if report.rows else []
    lines = [f"OK: {', '.join(counts)}."]
    if report.checksums:
        lines.append(f"{report.checksums:,} file(s) match their checksums.")
    elif report.format == "jsonl":
        lines.append("Each line is a JSON object.")
    elif report.format == "parquet":
        lines.append("Pages match their checksums, if the writer stored any.")
    else:
        lines.append("These files have no checksums, so a token that has changed to another valid id goes unnoticed.")
    if report.highest_id is not None:
        limit = "Pass --vocab-size to check it" if report.id_limit is None else f"The limit is {report.id_limit}"
        lines.append(f"The highest id is {report.highest_id}. {limit}.")
    return lines
