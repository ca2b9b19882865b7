"""What batches must hold, in plain Python. A row is a list of pieces, and the token and document that follow it."""

import collections
import functools
import itertools

import numpy as np
import xxhash

ALL_FIELDS = [
    *("inputs", "targets", "input_ids", "labels", "position_ids", "segment_ids"),
    *("cu_seqlens", "max_seqlen", "source_ids", "sample_ids"),
]
LOSS_FIELDS = ["loss_mask", "num_targets"]


class Untrained(int):
    """A token that a mask leaves out of the loss."""


def with_masks(documents, masks):
    pairs = (zip(document, mask, strict=True) for document, mask in zip(documents, masks, strict=True))
    return [[token if trained else Untrained(token) for token, trained in own] for own in pairs]


def kept_whole(documents, seq_len, too_long):
    """What is left of documents with masks, or None if they are refused."""
    if too_long == "error":
        return documents if max(map(len, documents)) <= seq_len else None
    return [
        document[:seq_len]
        for document in documents
        if len(document) <= seq_len
        or (too_long == "truncate" and any(type(token) is not Untrained for token in document[1:seq_len]))
    ] or None


def split(documents, shares, *, nearest):
    """Cuts move to the next end of a document, or to the nearest one that leaves tokens on both sides."""
    ends = np.cumsum([len(document) for document in documents]).tolist()
    cuts = []
    for share in np.cumsum(shares)[:-1] / sum(shares):
        wanted = round(ends[-1] * share)
        allowed = ends[:-1] if nearest else [end for end in ends if end >= wanted]
        cuts.append(ends.index(min(reversed(allowed), key=lambda end: abs(end - wanted), default=ends[-1])) + 1)
    return [documents[first:stop] for first, stop in itertools.pairwise([0, *cuts, len(documents)])]


def pieces_of(documents, seq_len):
    return [document[at : at + seq_len] for document in documents for at in range(0, len(document), seq_len)]


def best_fit_decreasing(lengths, seq_len):
    """The rows, as lists of numbers. Of equally full rows, the one that was last added to takes the piece."""
    rows = []
    for number in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        fitting = [row for row in rows if sum(lengths[i] for i in row) + lengths[number] <= seq_len]
        row = max(reversed(fitting), key=lambda row: sum(lengths[i] for i in row), default=[])
        rows = [other for other in rows if other is not row] + [[*row, number]]
    return sorted(map(sorted, rows))


def rows_of(documents, seq_len, packing, with_targets, short_row=False):
    """Each row as (pieces, the next token or None, whether that lies in the row's last document)."""
    if packing == "concat":
        stream = [(token, number) for number, document in enumerate(documents) for token in document]
        rows = []
        inputs = stream[: len(stream) - with_targets]
        for start in range(0, len(inputs) if short_row else len(inputs) - seq_len + 1, seq_len):
            window = inputs[start : start + seq_len]
            pieces = [[token for token, _ in run] for _, run in itertools.groupby(window, lambda pair: pair[1])]
            token, document = stream[start + len(window)] if with_targets else (None, None)
            rows.append((pieces, token, document == window[-1][1]))
        return rows
    pieces = pieces_of(documents, seq_len)
    numbers = [[i] for i in range(len(pieces))]
    if packing == "best_fit":
        numbers = best_fit_decreasing(list(map(len, pieces)), seq_len)
    return [([pieces[i] for i in row], None, False) for row in numbers]


def batch_of(rows, seq_len, *, packed, mask, pad_id, max_segments=None, ignore_index=-100, loss_of=None):
    """All fields but the ids. None stands for a padding row. `loss_of` names the field that `LOSS_FIELDS` follow."""
    fields, lengths = {name: [] for name in ALL_FIELDS[:6]}, []
    for row, is_packed in zip(rows, np.broadcast_to(packed, len(rows)), strict=True):
        pieces, following, runs_on = row or ([], None, False)
        tokens, padding = list(itertools.chain(*pieces)), seq_len - sum(map(len, pieces))
        targets = [*tokens[1:], following][: len(tokens)]
        if mask or is_packed:
            targets = [token for piece in pieces for token in (*piece[1:], -100)]
            targets[-1:] = [following] if runs_on else targets[-1:]
        labels = [token for piece in pieces for token in (-100, *piece[1:])] if mask else tokens
        for name, values, fill in (
            ("inputs", tokens, pad_id),
            ("input_ids", tokens, pad_id),
            ("targets", targets, -100),
            ("labels", labels, -100),
            ("position_ids", [at for piece in pieces for at in range(len(piece))], 0),
            ("segment_ids", [number for number, piece in enumerate(pieces, 1) for _ in piece], 0),
        ):
            fields[name].append(values + [fill] * padding)
        lengths += [*map(len, pieces), *([padding] if padding else [])]
    for name in ("targets", "labels"):
        counted = [[float(value != -100 and type(value) is not Untrained) for value in row] for row in fields[name]]
        fields[name] = np.where(counted, fields[name], ignore_index).tolist()
        if name == loss_of:
            fields |= {"loss_mask": counted, "num_targets": int(np.sum(counted))}
    padded = lengths + [0] * ((max_segments or 0) - len(lengths))
    return fields | {"cu_seqlens": np.cumsum([0, *padded]).tolist(), "max_seqlen": max(lengths)}


def as_lists(batch):
    return {name: np.asarray(value).tolist() for name, value in batch.items()}


# The order, for a whole epoch at a time. It shares its constants with the product, and no code.

_GOLDEN, _WORD = 0x9E3779B97F4A7C15, 2**64 - 1
_SAMPLES, _BLOCKS, _INSIDE_BLOCK, _LONG_PIECES, _SHORT_PIECES, _INSIDE_PIECE, _ROTATION = range(1, 8)


def _mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _WORD
    return x ^ x >> 31


def _key(key, *values):
    for value in values:
        key = _mix(_mix(key + _GOLDEN & _WORD) ^ value)
    return key


def _permutations(count, keys):
    """One of range(count) for each key."""
    bits = max(4, (count - 1).bit_length())
    low_size, high_size = 2 ** (bits // 2), 2 ** (bits - bits // 2)
    high, low = np.divmod(np.arange(2**bits, dtype="u8"), low_size)
    keys = np.array(keys, "u8").reshape(-1, 1)
    for _ in range(12 if bits < 12 else 4):
        high = (high + _mix((keys := keys + _GOLDEN) ^ low)) % high_size
        low = (low + _mix((keys := keys + _GOLDEN) ^ high)) % low_size
    table = (high * low_size + low).astype(int)
    found = table[:, :count]
    while (found >= count).any():
        found = np.where(found >= count, np.take_along_axis(table, found, 1), found)
    return found


def _in_blocks(count, key, size, lanes):
    (blocks,) = _permutations(count // size, [_key(key, _BLOCKS)])
    dealt, left = np.split(blocks, [len(blocks) // lanes * lanes])
    turns = []
    if len(dealt):
        inside = _permutations(size, [_key(key, _INSIDE_BLOCK, block) for block in dealt.tolist()])
        turns = (dealt[:, None] * size + inside).reshape(-1, lanes, size).transpose(0, 2, 1).ravel().tolist()
    rest = [block * size + i for block in left.tolist() for i in range(size)] + [*range(len(blocks) * size, count)]
    rest = np.roll(np.array(rest, int), -(_key(key, _ROTATION) % max(1, len(rest))))
    length, long = divmod(len(rest), lanes)
    pieces = []
    for part, own, purpose in (
        (rest[: long * (length + 1)].reshape(long, length + 1), range(long), _LONG_PIECES),
        (rest[long * (length + 1) :].reshape(lanes - long, length), range(long, lanes), _SHORT_PIECES),
    ):
        inside = _permutations(part.shape[1], [_key(key, _INSIDE_PIECE, lane) for lane in own])
        pieces += np.take_along_axis(part[_permutations(len(own), [_key(key, purpose)])[0]], inside, 1).tolist()
    return turns + [piece[i] for i in range(length + 1) for piece in pieces if i < len(piece)]


@functools.lru_cache(4096)
def epoch_order(count, epoch, *, shuffle, seed, block_samples, lanes):
    if shuffle == "block":
        return _in_blocks(count, _key(seed, epoch), block_samples, lanes)
    return _permutations(count, [_key(seed, epoch, _SAMPLES)])[0].tolist() if shuffle else range(count)


def _endless(count, **order):
    return itertools.chain.from_iterable(epoch_order(count, epoch, **order) for epoch in itertools.count())


def _dealt(weights):
    """Names without end. Each fork of a balanced tree keeps its left side as near to its share as can be."""
    if len(weights) == 1:
        yield from itertools.repeat(*weights)
    names = sorted(weights)
    left, right = ({name: weights[name] for name in part} for part in np.split(np.array(names), [len(names) // 2]))
    share, sides, given = 2**63 * sum(left.values()) // sum(weights.values()), (_dealt(right), _dealt(left)), 0
    for row in itertools.count(1):
        due = (row * share + 2**62) // 2**63
        yield next(sides[due - given])
        given = due


class Order:
    """The global order of one dataset. A row is (source, sample), and a padding row has -1 for both."""

    def __init__(self, count, *, repeat, drop_last, **order):
        self._count, self._repeat, self._drop_last, self._order = count, repeat, drop_last, order
        self._epoch, self._left = 0, list(epoch_order(count, 0, **order))

    def _next_epoch(self):
        self._epoch += 1
        return list(epoch_order(self._count, self._epoch, **self._order))

    def step(self, rows):
        while self._repeat and len(self._left) < rows:
            self._left += self._next_epoch()
        if len(self._left) < (rows if self._drop_last else 1):
            self._left = self._next_epoch()
        samples, self._left = self._left[:rows], self._left[rows:]
        return [(0, sample) for sample in samples] + [(-1, -1)] * (rows - len(samples))


class MixedOrder:
    """Likewise for a mixture. `counts` has the sources' names, and `schedule` has whole numbers as weights."""

    def __init__(self, counts, schedule, *, seed, **order):
        self._names, self._schedule, self._position = list(counts), dict(schedule), 0
        self._samples = {
            name: _endless(count, seed=_key(seed, xxhash.xxh3_64_intdigest(name.encode())), **order)
            for name, count in counts.items()
        }

    def _row(self):
        if self._position in self._schedule:
            self._sources = _dealt(self._schedule[self._position])
        self._position += 1
        name = next(self._sources)
        return self._names.index(name), next(self._samples[name])

    def step(self, rows):
        return [self._row() for _ in range(rows)]


def _hashed(text):
    return xxhash.xxh3_64_intdigest(text.encode())


def _source_at(weights, at, key, low=0):
    """The name at one place of a deal. With a key the line of each fork wanders."""
    names = sorted(weights)
    if len(names) == 1:
        return names[0]
    middle = len(names) // 2
    share = 2**63 * sum(weights[name] for name in names[:middle]) // sum(weights.values())

    def line(rows):
        if not key or share in (0, 2**63):
            return (rows * share + 2**62) // 2**63
        span = 2 ** (64 - min(share, 2**63 - share).bit_length())
        knot, past = divmod(rows, span)
        old, still, new = (_mix(_mix(key + low + middle & _WORD) + (knot + i) * _GOLDEN & _WORD) // 2 for i in range(3))
        return (rows * share + still + old + (new - old) * past // span) // 2**63

    left = line(at) - line(0)
    if line(at + 1) > line(at):
        return _source_at({name: weights[name] for name in names[:middle]}, left, key, low)
    return _source_at({name: weights[name] for name in names[middle:]}, at - left, key, low + middle)


Window = collections.namedtuple("Window", "name epoch data number")  # `data` is what its source was in that epoch


class Run:
    """A run that changes, played one row after another with lists of all that is left. It never seeks.

    A row is a `Window` and the number of a sample in it, or None for padding.
    """

    def __init__(self, *, order, repeat, drop_last, **shuffle):
        self._order, self._repeat, self._drop_last, self._shuffle = order, repeat, drop_last, shuffle
        self._width = shuffle["lanes"] if shuffle["shuffle"] == "block" else 1
        self._parts, self._open, self._taken = 1, [], 0  # the windows that are being cut up, and the rows from them
        self._epoch, self._left = -1, []  # without weights: the windows of the epoch that are not open yet
        self._dealt, self._streams, self._counts = 0, collections.defaultdict(list), collections.Counter()
        self._schedule = None
        self.windows_passed = 0  # those that are closed
        self.passed_over = []  # as (window, from, to), in fractions of it

    def resume(self, data, windows, parts, schedule):
        """From now on the sources are `data`, with so many `windows`, which are cut into so many parts."""
        if self._taken and parts != self._parts:
            while self._taken % self._group:
                self.pass_over([self._row()])
            if self._taken:
                begun = self._taken // self._group
                turns = -(-begun * parts // self._parts)
                self.passed_over += [(own, begun / self._parts, turns / parts) for own in self._open]
                self._taken = turns * self._group
        self._data, self._windows, self._parts, self._schedule = data, windows, parts, schedule
        self._close()

    def pass_over(self, rows):
        self.passed_over += [(own, part / self._parts, (part + 1) / self._parts) for own, part in filter(None, rows)]

    @property
    def rows_passed(self):
        return self.windows_passed * self._parts + self._taken

    def step(self, rows):
        if self._schedule or self._repeat:
            return [self._row() for _ in range(rows)]
        while 0 < self._rows_left() < rows and self._drop_last:
            self.pass_over([self._row()])
        first = self._row()
        return [first, *(self._row() if self._rows_left() else None for _ in range(rows - 1))]

    def _rows_left(self):
        return (len(self._left) + len(self._open)) * self._parts - self._taken

    def _row(self):
        if not self._taken:
            if not (self._schedule or self._left):
                self._begin_epoch()
            self._group = self._width if self._schedule else min(self._width, len(self._left))
        part, place = divmod(self._taken, self._group)
        if not part:
            self._open.append(self._deal() if self._schedule else self._left.pop(0))
        row, self._taken = (self._open[place], part), self._taken + 1
        self._close()
        return row

    def _close(self):
        if self._taken and self._taken == self._group * self._parts:
            self.windows_passed, self._open, self._taken = self.windows_passed + self._group, [], 0

    def _begin_epoch(self):
        self._epoch += 1
        every = [Window(n, self._epoch, self._data[n], i) for n in sorted(self._data) for i in range(self._windows[n])]
        self._left = [every[i] for i in epoch_order(len(every), self._epoch, **self._shuffle)]

    def _deal(self):
        start, weights = [phase for phase in self._schedule if phase[0] <= self._dealt][-1]
        seed, lanes = self._shuffle["seed"], self._width if self._order == 2 else 1
        turn, lane = divmod(self._dealt, lanes)
        self._dealt += 1
        if self._order == 1:
            name = _source_at(weights, turn - start, None)
        else:
            name = _source_at(weights, turn + lane, self._shuffle["shuffle"] != "block" and _hashed(f"deal {seed}") | 1)
        stream, at = self._streams[name], self._counts[name, lane] * lanes + lane
        self._counts[name, lane] += 1
        while len(stream) <= at:
            epoch = stream[-1].epoch + 1 if stream else 0
            numbers = epoch_order(self._windows[name], epoch, **self._shuffle | {"seed": _key(seed, _hashed(name))})
            stream += [Window(name, epoch, self._data[name], number) for number in numbers]
        return stream[at]

    def has_finished(self, name, epoch):
        if not self._schedule:
            return epoch < self._epoch
        lanes = self._width if self._order == 2 else 1
        behind = min(self._counts[name, lane] * lanes + lane for lane in range(lanes))
        return not any(own.name == name and own.epoch <= epoch for own in [*self._open, *self._streams[name][behind:]])
