"""Show a dataset's size, document lengths and padding, or the text of a row, a document or a training step."""

import argparse
import json
from typing import Any

from ..dataset import Mixture, open_dataset
from ..errors import ArgumentError, StateError, printable, trying_to
from ..loader.samples import PACKINGS, TOO_LONG
from ..tools.inspection import Inspector, terminal, wording
from . import opening

_SEQ_LEN = 2048
_OF_A_STEP = (
    *("epoch", "after", "batch_size", "world_size", "rank", "seed", "shuffle", "packing", "repeat", "drop_last"),
    *("too_long", "output", "block_samples", "lanes", "max_seq_len", "order"),
)


def _range(text: str) -> tuple[int, int]:
    start, colon, stop = text.partition(":")
    if not (colon and start.isdecimal() and stop.isdecimal()):
        raise argparse.ArgumentTypeError(f"expected START:STOP, such as 0:100, not {text!r}")
    return int(start), int(stop)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SRC", help="a folder, a file, a glob or a URL; for a mixture, NAME=SRC")
    add("--seq-len", type=int, metavar="N", help=f"the context length (default for the overview: {_SEQ_LEN})")
    add("--row", type=int, metavar="I", help="show every column of this row, counted from 0")
    add("--document", type=int, metavar="I", help="show the text of this document, counted from 0")
    add("--tokens", type=_range, metavar="START:STOP", help="show the text of this range of tokens")
    add("--html", metavar="FILE", help="write the output as a web page, with the overview and plots")
    opening.configure(parser)
    add = parser.add_argument_group(
        "what a step saw", "Pass --state, or the arguments that the run's Loader had. The defaults are the Loader's."
    ).add_argument
    add("--step", type=int, metavar="N", help="show this batch of the run, counted from 0 and across epochs")
    add("--epoch", type=int, metavar="N", help="count --step from the start of this epoch")
    add("--state", metavar="FILE", help="a loader's state_dict() as JSON; without --step, show its next batch")
    add("--after", type=int, metavar="N", help="with --state, show the batch N steps after its next one")
    add("--batch-size", type=int, metavar="N", help="rows in one rank's batch")
    add("--world-size", type=int, metavar="N", help="the number of ranks (default: 1)")
    add("--rank", type=int, metavar="N", help="show only this rank's rows (default: all ranks)")
    add("--seed", type=int, metavar="N", help="the seed of the shuffle")
    add("--shuffle", choices=("full", "block", "false"), help="the kind of shuffle")
    add("--packing", choices=("auto", *PACKINGS), help="how documents were put into rows")
    add("--too-long", choices=TOO_LONG, help="what was done with conversations longer than a row")
    add("--repeat", action="store_true", default=None, help="the run had repeat=True")
    add("--no-drop-last", dest="drop_last", action="store_false", default=None, help="the run had drop_last=False")
    add("--output", metavar="NAME", help="pairs, tokens, transformers, or a comma-separated list of fields")
    add("--block-samples", type=int, metavar="N", help="samples in each block of a block shuffle")
    add("--lanes", type=int, metavar="N", help="blocks that a block shuffle reads from at a time")
    add("--max-seq-len", type=int, metavar="N", help="the longest context length, for a run that changes it")
    add("--order", type=int, metavar="N", help="the version of the sample order: 1 or 2")
    add("--weights", metavar="JSON", help='a mixture\'s weights, such as \'{"web": 0.7, "code": 0.3}\', or a schedule')


def run(args: argparse.Namespace) -> None:
    state = _state(args.state)
    inspector, report = _inspector(args, isinstance(state, dict) and "sources" in state), dict[str, Any]()
    given = {name: value for name in _OF_A_STEP if (value := getattr(args, name)) is not None}
    if args.step is not None or args.state is not None:
        if args.shuffle == "false":
            given["shuffle"] = False
        if args.output not in (None, "pairs", "tokens", "transformers"):
            given["output"] = args.output.split(",")
        report["step"] = inspector.step(args.step, state=state, seq_len=args.seq_len, **given)
    elif given:
        raise ArgumentError(
            f"{next(iter(given))} is only used to show a step. Pass --step or --state too, or leave it out."
        )
    if args.row is not None:
        report["row"] = inspector.row(args.row)
    if args.document is not None:
        report["document"] = inspector.document(args.document)
    if args.tokens is not None:
        report["tokens"] = inspector.tokens(*args.tokens)
    seq_len = report.get("step", {}).get("seq_len", _SEQ_LEN if args.seq_len is None else args.seq_len)
    if args.html is not None:
        report = inspector._write_page(args.html, report, seq_len)
    elif not report:
        report = inspector._overview(seq_len)
    if args.json:
        print(json.dumps(report | ({"row": wording.plain(report["row"])} if "row" in report else {})))
    elif args.html is not None:
        print(printable(f"Wrote {args.html}"))
    else:
        for line in terminal.lines(report):
            print(line)


def _inspector(args: argparse.Namespace, of_mixture: bool) -> Inspector:
    options = opening.options(args)
    if args.weights is None and not (of_mixture and "=" in args.sources[0]):
        return Inspector(opening.recipe_in(args) or args.sources, tokenizer=args.tokenizer, **options)
    try:
        weights = json.loads(args.weights or "null")
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f'--weights must be JSON such as {{"web": 0.7, "code": 0.3}}: {error}') from None
    places: dict[str, list[str]] = {}
    for name, equals, path in (source.partition("=") for source in args.sources):
        if not equals:
            raise ArgumentError(f"write each dataset of a mixture as NAME=PATH. {name!r} has no name.")
        places.setdefault(name, []).append(path)
    sources = {name: open_dataset(own, **options) for name, own in places.items()}
    return Inspector(Mixture(sources, weights), tokenizer=args.tokenizer)


def _state(path: str | None) -> Any:
    if path is None:
        return None
    with trying_to(f"read {path}"), open(path, "rb") as file:
        try:
            return json.load(file) or {}
        except (ValueError, RecursionError):
            raise StateError(f"{path} is not JSON. Write it with json.dump(loader.state_dict(), file).") from None
