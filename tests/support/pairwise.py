"""Thins out the cases of a test that has several parameters."""

import collections
import itertools


def spare_cases(items):
    """Those that can be left out, such that any two values of two parameters still meet in some case of their test."""
    tests, spare = collections.defaultdict(dict), []
    for item in items:
        values = [(name, repr(value)) for name, value in item.callspec.params.items()]
        tests[item.function][item] = set(itertools.combinations(values, 2))
    for pairs_of in tests.values():
        missing = set().union(*pairs_of.values())
        while missing:
            missing -= pairs_of.pop(max(pairs_of, key=lambda item: len(pairs_of[item] & missing)))
        spare += pairs_of
    return spare
