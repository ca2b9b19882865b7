"""Tokenizing one unit. The worker reads the text and writes the shards, so neither passes through a pipe."""

import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import trying_to
from ..formats.native import ShardWriter, origins
from ..text import corpus
from ..text.base import BadRow, Piece
from ..tokenizer import Tokenizer, spelling
from ..tokenizer.chat import counts
from ..tokenizer.chat.settings import ChatSettings
from ..tokenizer.families import Family
from . import chat
from .tasks import Result, Tools

BAD_ROWS_SUFFIX = ".bad"  # a line of JSON for each: the piece's number in the unit, the row and the reason
ROWS_SUFFIX = ".rows"  # three int64 for each run of consecutive rows: its first document, its piece and its row


@dataclass(frozen=True)
class JobSettings:
    """What is the same for all tasks of a job."""

    bos: int | None
    eos: int | None
    dtype: np.dtype[Any]
    shard_size: int
    skip: bool
    folder: str
    fingerprint: str  # of all settings that shape the output
    special_tokens: str = "text"
    chat: ChatSettings | None = None
    family: Family | None = None  # if fastokens encodes
    takes_ids: bool = False

    def applied_to(self, tokenizer: Tokenizer) -> Tokenizer:
        names = ("bos", "eos", "special_tokens", "family", "takes_ids")
        return dataclasses.replace(tokenizer, **{name: getattr(self, name) for name in names})

    def chat_encoder(self, tools: Tools) -> Any:
        """The worker's `ChatEncoder`, or None without chat. It is kept: it is slow to make, and caches its probes."""
        if self.chat and self.fingerprint not in tools.chat_encoders:
            from ..tokenizer.chat.encoding import ChatEncoder

            tools.chat_encoders = {
                self.fingerprint: ChatEncoder(self.applied_to(tools.tokenizer), self.chat, self.dtype)
            }
        return tools.chat_encoders.get(self.fingerprint)


@dataclass(frozen=True)
class Unit:
    settings: JobSettings
    name: str
    pieces: Sequence[Piece]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def folder(self) -> str:
        return self.settings.folder

    @property
    def doing(self) -> str:
        return f"read {corpus.name_of(self.pieces[0].file)}"

    def run(self, tools: Tools, prefix: str, report: Callable[[int], object]) -> Result:
        tokenizer = self.settings.applied_to(tools.tokenizer)
        dtype, chat_encoder = self.settings.dtype, self.settings.chat_encoder(tools)
        chat_counts: dict[str, int] = {}
        mask: NDArray[np.bool_] | None
        sample = spelling.Sample()
        characters = empty = bad = 0
        lines = [0] * len(self.pieces)
        listed: dict[str, int] = {}
        pieces, rows = [np.empty(0, np.int64)], [np.empty(0, np.int64)]  # of each document
        with ShardWriter(self.folder, prefix, dtype, self.settings.shard_size) as writer:
            for number, piece in enumerate(self.pieces):
                for batch in tools.cursor.read(piece):
                    if chat_encoder:
                        batch, (tokens, lengths, mask, _, counted) = chat.encode(chat_encoder, batch)
                        chat_counts = counts.total([chat_counts, counted])
                    if batch.bad_rows:
                        if not self.settings.skip:
                            raise corpus.refusal(piece, batch)
                        listed[prefix + BAD_ROWS_SUFFIX] = self._list(prefix + BAD_ROWS_SUFFIX, number, batch.bad_rows)
                    if not chat_encoder:
                        sample.add(batch.texts)
                        (tokens, lengths), mask = tokenizer.encode(batch.texts, corpus.name_of(piece.file), dtype), None
                    rows.append(np.array(batch.rows, np.int64)[lengths > 0])
                    pieces.append(np.full(len(rows[-1]), number))
                    lengths = lengths[lengths > 0]
                    writer.add(tokens, lengths, mask)
                    empty += len(batch.rows) - len(lengths)
                    bad += len(batch.bad_rows)
                    lines[number] += batch.lines
                    characters += (step := sum(map(len, batch.texts)))
                    report(step)
                corpus.check_unchanged(piece.file)
            shards = writer.finish()
        listed[prefix + ROWS_SUFFIX] = self._note(prefix + ROWS_SUFFIX, np.concatenate(pieces), np.concatenate(rows))
        files = writer.sizes() | listed
        place = tools.cursor.at_end, tools.cursor.fraction
        return Result(self.name, files, characters, shards, empty, bad, lines, *place, chat_counts, sample.counts())

    def _note(self, name: str, pieces: NDArray[np.int64], rows: NDArray[np.int64]) -> int:
        path, starts = os.path.join(self.folder, name), origins.run_starts(pieces, rows)
        with trying_to(f"write {path}"), open(path, "wb") as file:
            return file.write(np.stack([starts, pieces[starts], rows[starts]], axis=1).tobytes())

    def _list(self, name: str, piece_number: int, rows: list[BadRow]) -> int:
        path = os.path.join(self.folder, name)
        with trying_to(f"write {path}"), open(path, "ab") as file:
            file.writelines(json.dumps([piece_number, row.row, row.reason]).encode() + b"\n" for row in rows)
            return file.tell()
