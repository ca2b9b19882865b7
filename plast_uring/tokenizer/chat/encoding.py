"""`ChatEncoder`, which turns rows into documents with masks."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import ArgumentError
from ..encoders import Documents
from ..tokenizer import Tokenizer
from . import conversations, counts, sandbox
from .conversations import ASSISTANT, Completion, Conversation, Refused
from .markers import Markers
from .masks import Masker, agreeing
from .settings import DEFAULT, TOOL_USE, ChatSettings
from .template import Marked, Template

_Masked = tuple[NDArray[Any], NDArray[np.bool_]]


class Encoded(NamedTuple):
    tokens: NDArray[Any]
    lengths: NDArray[np.int64]
    mask: NDArray[np.bool_]
    refused: dict[int, Refused]  # by the row's place in the batch
    counts: dict[str, int]


class _Rendered(NamedTuple):
    marked: Marked
    spells_marker: bool
    lost_nulls: bool


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, settings: ChatSettings, dtype: np.dtype[Any]) -> None:
        """With the tokenizer's `special_tokens="parse"`, a message that spells a marker gets its id."""
        self.settings, self._dtype = settings, dtype
        self._hides = tokenizer.special_tokens != "parse"
        vocabulary = tokenizer.encoder().vocabulary()
        self._for_strings = dataclasses.replace(tokenizer, bos=settings.bos, eos=settings.eos)
        self._for_prompts = dataclasses.replace(self._for_strings, eos=None)
        self._tokenizer = dataclasses.replace(tokenizer, bos=None, eos=None, special_tokens="parse")
        eos = None if settings.eos is None else tokenizer.spelling(settings.eos)
        literal = [*map(sandbox.literal_text, settings.template.values()), *map(str, settings.variables.values())]
        self._markers = Markers(tokenizer.definition, vocabulary, "\n".join([*literal, eos or ""]))
        self._templates = {
            name: Template(
                sandbox.Renderer(source, settings.variables, settings.date), self._markers, settings.train_on, eos
            )
            for name, source in settings.template.items()
        }
        highest_id = max(vocabulary.values())
        self._masker = Masker(self._markers, lambda text: self._plainly([text])[0].tolist(), highest_id)
        self._private_masker = Masker(self._markers, lambda text: self._privately([text])[0].tolist(), highest_id)

    def encode(self, rows: Iterable[tuple[Any, bool]]) -> Encoded:
        """Each row comes with whether Arrow has padded it with nulls."""
        refused: dict[int, Refused] = {}
        ready: dict[int, _Rendered | Completion] = {}
        for place, (row, padded) in enumerate(rows):
            try:
                ready[place] = self._prepare(conversations.parse(row, self.settings.text_column, padded))
            except Refused as refusal:
                refused[place] = refusal
            except RecursionError:
                refused[place] = Refused("it is nested too deeply")
        rendered = {place: item for place, item in ready.items() if isinstance(item, _Rendered)}
        done = self._completions({place: item for place, item in ready.items() if isinstance(item, Completion)})
        for spells, encode, masker in (
            (False, self._plainly, self._masker),
            (True, self._privately, self._private_masker),
        ):
            group = {place: item.marked for place, item in rendered.items() if item.spells_marker == spells}
            all_ids = _split(encode([marked.text for marked in group.values()])) if group else []
            for (place, marked), ids in zip(group.items(), all_ids, strict=True):
                try:
                    done[place] = ids, masker.mask(marked.text, marked.spans, ids)
                except Refused as refusal:
                    refused[place] = refusal
        refused |= {
            place: Refused("it has no token to train on") for place, (_, mask) in done.items() if not mask.any()
        }
        kept = sorted(done.keys() - refused.keys())
        tokens = np.concatenate([np.empty(0, self._dtype), *(done[place][0] for place in kept)])
        mask = np.concatenate([np.empty(0, np.bool_), *(done[place][1] for place in kept)])
        lengths = np.array([len(done[place][0]) for place in kept], np.int64)
        counted = _counts([rendered[place] for place in kept if place in rendered], lengths, mask)
        return Encoded(tokens, lengths, mask, refused, counted)

    def _prepare(self, parsed: Conversation | Completion) -> _Rendered | Completion:
        if isinstance(parsed, Completion):
            _check_unicode("".join(parsed))
            return parsed
        if not self._templates:
            raise ArgumentError(
                "the tokenizer has no chat template. Pass one as Chat(template=...) (--chat-template), or use the "
                "tokenizer of an instruction-tuned model."
            )
        spells_marker = self._hides and self._hide_markers(parsed)
        marked = self._templates[TOOL_USE if parsed.tools and TOOL_USE in self._templates else DEFAULT].mark(parsed)
        _check_unicode(marked.text)
        return _Rendered(marked, spells_marker, parsed.lost_nulls)

    def _hide_markers(self, conversation: Conversation) -> bool:
        """Hide markers in messages, and say if there were any. An answer keeps non-special ones, as `<think>`."""
        hide, before = self._markers.hide, (conversation.messages, conversation.tools, conversation.variables)
        if not self._markers.are_in(before):
            return False
        messages = [hide(message, special_only=message["role"] == ASSISTANT) for message in conversation.messages]
        after = messages, hide(conversation.tools), hide(conversation.variables)
        conversation.messages, conversation.tools, conversation.variables = after
        return after != before

    def _plainly(self, texts: list[str]) -> Documents:
        return self._tokenizer.encode(texts, dtype=self._dtype)

    def _privately(self, texts: list[str]) -> Documents:
        tokenizer, real_ids = self._private_tokenizer
        tokens, lengths = tokenizer.encode(list(map(self._markers.privately, texts)), dtype=np.dtype(np.uint32))
        return real_ids[tokens].astype(self._dtype), lengths

    @functools.cached_property
    def _private_tokenizer(self) -> tuple[Tokenizer, NDArray[np.int64]]:
        tokenizer = Tokenizer(self._markers.private_definition(), special_tokens="parse")
        return tokenizer, self._markers.real_ids(tokenizer.encoder().vocabulary())

    def _completions(self, pairs: dict[int, Completion]) -> dict[int, _Masked]:
        if not pairs:
            return {}
        wholes = _split(self._for_strings.encode(["".join(pair) for pair in pairs.values()], dtype=self._dtype))
        prompts = _split(self._for_prompts.encode([pair.prompt for pair in pairs.values()], dtype=self._dtype))
        done = {}
        for place, ids, prompt in zip(pairs, wholes, prompts, strict=True):
            start = max(agreeing(ids, prompt.tolist()), self.settings.bos is not None)
            done[place] = ids, np.arange(len(ids)) >= (0 if self.settings.train_on == "all" else start)
        return done


def _split(documents: Documents) -> list[NDArray[Any]]:
    tokens, lengths = documents
    return [tokens[start:end] for start, end in itertools.pairwise([0, *np.cumsum(lengths).tolist()])]


def _check_unicode(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        remedy = "Fix or remove it; or, if the file has another encoding, pass that as encoding"
        raise Refused("its text has a lone surrogate, or a byte that is not UTF-8", remedy) from None


def _counts(rows: list[_Rendered], lengths: NDArray[np.int64], mask: NDArray[np.bool_]) -> dict[str, int]:
    return {
        counts.TRAINED: int(np.count_nonzero(mask)),
        counts.LONGEST: int(lengths.max(initial=0)),
        counts.SPELLED: sum(row.spells_marker for row in rows),
        counts.DROPPED_REASONING: sum(row.marked.dropped_reasoning for row in rows),
        counts.APPENDED_EOS: sum(row.marked.appended_eos for row in rows),
        counts.LOST_NULLS: sum(row.lost_nulls for row in rows),
    }
