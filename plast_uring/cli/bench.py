"""Measure the loader and the pretokenizer beside their baselines, on your own disk."""

import argparse
import dataclasses
import json
import os
import sys

from .. import arguments
from ..errors import ArgumentError, printable
from ..tools.bench import chart, suite
from ..tools.bench.job import UNIT
from ..tools.bench.measure import Results


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("corpus", nargs="?", metavar="CORPUS", help="text to measure with (default: Python's own source)")
    add("--dir", default=".", help="a folder on the disk to measure, with 15 GiB free (default: the current one)")
    add("--tokenizer", default=suite.Settings.tokenizer, metavar="NAME", help="default: %(default)s")
    add("--size", metavar="SIZE", help="of the shards that are read (default: 6GiB)")
    add("--text-size", metavar="SIZE", help="of the text that is tokenized (default: 1GiB)")
    add("--rounds", type=int, metavar="N", help="runs of each side, whose median counts (default: 5)")
    add("--only", action="append", choices=suite.GROUPS, help="run this group alone; may be repeated")
    add("--chart", metavar="FILE", help="draw the group 'peers' into an .svg, .png or .pdf file; needs matplotlib")
    add("--quick", action="store_true", help="one round on a little data: shows that it runs, and little else")


def run(args: argparse.Namespace) -> None:
    base = suite.QUICK if args.quick else suite.Settings()
    settings = suite.Settings(
        folder=arguments.path("--dir", args.dir),
        corpus=args.corpus,
        tokenizer=args.tokenizer,
        data_bytes=arguments.size("--size", args.size or base.data_bytes, suite.MIN_DATA_BYTES),
        text_bytes=arguments.size("--text-size", args.text_size or base.text_bytes),
        rounds=arguments.integer("--rounds", base.rounds if args.rounds is None else args.rounds, 1),
    )
    groups, figure = tuple(args.only or suite.GROUPS), None
    if args.chart is not None:
        folder = os.path.dirname(args.chart) or "."
        if not args.chart.endswith((".svg", ".png", ".pdf")) or not os.path.isdir(folder):
            raise ArgumentError(f"--chart must name an .svg, .png or .pdf file in a folder that exists: {args.chart}")
        groups, figure = (*groups, "peers"), chart.new_figure()
    results = Results({}, [])
    for part in suite.run(settings, groups, lambda text: print(printable(text), file=sys.stderr)):
        if part.rows and not args.json:
            _show_rows(part, heading=not results.rows)
        results += part
    _show_the_rest(results, args.json)
    if figure is not None:
        chart.draw(figure, results.loaders, args.chart)


def _show_rows(results: Results, *, heading: bool) -> None:
    if heading:
        print(f"{'Job':<30}{'Ours':>9} {'':<12}{'Baseline':<20}{'':>9}{'Ratio':>9}  Target")
    for row in results.rows.values():
        target = f"{row.target:g}x or {'less' if row.at_most else 'more'}"
        figures = f"{row.ours:9.2f} {row.unit:<12}{row.baseline_name:<20}{row.baseline:9.2f}{row.ratio:8.2f}x"
        print(f"{row.job:<30}{figures}  {target}", flush=True)


def _show_the_rest(results: Results, as_json: bool) -> None:
    if as_json:
        rows = {key: dataclasses.asdict(row) | {"ratio": row.ratio} for key, row in results.rows.items()}
        print(json.dumps({"rows": rows, "loaders": results.loaders, "notes": results.notes}))
        return
    for state, rates in results.loaders.items():
        figures = ", ".join(f"{name}: {rates[name]:.1f}" for name in sorted(rates, key=lambda name: -rates[name]))
        print(f"Every loader, {state}, in {UNIT}. {figures}")
    for note in results.notes:
        print(printable(note))
