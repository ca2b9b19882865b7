"""Show what a mixture will train on: each source's share, tokens and epochs."""

import argparse
import json

from ..dataset import Mixture
from ..errors import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="the mixture's TOML file")
    add("--tokens", metavar="N", help="tokens to train on, such as 2T (default: as in FILE, else the data's size)")
    add("--seq-len", type=int, default=2048, metavar="N", help="the context length (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    plan = Mixture.from_file(args.file).plan(args.tokens, args.seq_len)
    if args.json:
        print(json.dumps(plan))
        return
    width = max(len(printable(name)) for name in (*plan, "Source"))
    print(f"{'Source':<{width}}{'Share':>9}{'Tokens':>22}{'Epochs':>10}")
    for name, own in plan.items():
        print(f"{printable(name):<{width}}{own['share']:>9.2%}{own['tokens']:>22,} {own['epochs']:>9.2f}")
    print(f"{'All':<{width}}{1:>9.2%}{sum(own['tokens'] for own in plan.values()):>22,}")
