"""What is counted while conversations are encoded, under the names that the manifest records."""

import collections
from collections.abc import Iterable, Mapping

TRAINED = "trained_tokens"
LONGEST = "tokens_of_the_longest"
SPELLED = "rows_that_spell_a_marker"
DROPPED_REASONING = "answers_without_their_reasoning"
APPENDED_EOS = "rows_with_an_appended_eos"
LOST_NULLS = "rows_with_nulls_removed"


def total(parts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Combine the counts of several batches, units or jobs."""
    counts: dict[str, int] = collections.defaultdict(int)
    for part in parts:
        for name, count in part.items():
            counts[name] = max(counts[name], count) if name == LONGEST else counts[name] + count
    return dict(counts)
