"""Comparing ids with the reference's while a job runs: those of an awkward text, and of a sample of the documents."""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from ..errors import DataError
from .encoders import Documents, Encoder, Form

# Where libraries, or two versions of one, are likely to disagree. Manifests and saved states depend on these lines.
AWKWARD = (
    "It's 3.14159 o'clock: they'RE 1234567 miles away, aren't they?! I'LL see... camelCaseHTTPServer a/b//\n/c",
    "  two  spaces\t\ttabs \n \n\r\n\r  end \x0b\x0c\x1c\x85\xa0\u2009\u2028\u3000x\x00\x7f\ufeff\u200b \n  ",
    "def f(x):\n        return {'a': [x ** 2, -1e-9]}  # " + "=" * 70 + " " * 40 + "z" * 150,
    "na\xefve cafe\u0301 \ufb01 \u0130\u0131\xdf\u1e9e\u01c5 \u041f\u0440\u0438\u0432\u0435\u0442 \u03a3\u03c2 \u212b",
    "\u6771\u4eac\u306f\u30ab\u30bf12\u5e74 \ud55c\u1112\u1161 \u0645\u0631\u062d\u0663 \u0915\u094d\u0937\u0e01\u0e34",
    "\U0001f469\u200d\U0001f467\U0001f3fd\ufe0f \u2460\xbd\u2167 \u2581\u0120 \U0001d400\U00020000\U0010ffff\ufffd",
    "<|endoftext|> </s> <s><unk> <0x41> <|im_end|>\n[SEP]",
    "it'\u017f",
    "a\u0345\u1ac1 \u0c15\u0c4d\u0c3c",
    "a\U0001246f \U00012686 1\U0001246f",
)

WITHOUT_FASTOKENS = "Run it again with PLAST_URING_FASTOKENS=off in the environment"

_FIRST_TOKENS = 8192  # of each process's documents, that are compared at once
_ONE_TOKEN_IN = 500  # of the later ones
_MAX_CHARACTERS = 16384  # of a document. Of a longer one, only the beginning is compared
_MAX_SHARE = 0.03  # of the time
_FREE_SECONDS = 0.05

Encode = Callable[[list[str], Form], Documents]


class Sample(NamedTuple):
    text: str
    parse: bool
    ids: bytes | None  # as uint32, without markers; None if the tokenizer has no way to spell the text
    is_fast: bool
    place: str | None = None  # None for a line of the awkward text


def _ids(encode: Encode, text: str, parse: bool) -> bytes | None:
    try:
        return encode([text], Form(parse=parse))[0].tobytes()
    except Exception:  # the older API raises plain Exception
        return None


def awkward_digest(reference: Encoder) -> str:
    return xxhash.xxh3_64_hexdigest(repr([_ids(reference.encode, text, False) for text in AWKWARD]).encode())


def awkward_samples(encode: Encode, texts: Iterable[str], *, is_fast: bool) -> list[Sample]:
    return [Sample(text, parse, _ids(encode, text, parse), is_fast) for text in texts for parse in (False, True)]


class Sampler:
    """Picks documents from those that fastokens has encoded."""

    def __init__(self, encode: Encode) -> None:
        self._encode = encode
        self._due = float(_FIRST_TOKENS)
        self._random = random.Random(0)

    def pick(self, texts: list[str], documents: Documents, form: Form, place: str) -> Iterator[Sample]:
        tokens, lengths = documents
        self._due += len(tokens) / _ONE_TOKEN_IN
        if self._due <= 0:
            return
        ends = np.cumsum(lengths)
        for number in self._random.sample(range(len(texts)), min(len(texts), 1 + int(self._due) // 16)):
            if len(text := texts[number]) > _MAX_CHARACTERS:
                ids = _ids(self._encode, text := text[:_MAX_CHARACTERS], form.parse)
            else:
                own = tokens[ends[number] - lengths[number] : ends[number]]
                ids = own[form.bos is not None : len(own) - (form.eos is not None)].astype(np.uint32).tobytes()
            yield Sample(text, form.parse, ids, True, place)
            self._due -= 16 + len(ids or b"") // 4
            if self._due <= 0:
                return


class Judge:
    """Compares samples with the reference, and passes over documents that would take too much of the time."""

    def __init__(self, reference: Encoder) -> None:
        self._reference = reference
        self._began = time.monotonic()
        self._spent_seconds = 0.0
        self._differing: Sample | None = None  # kept, since a second try would pick other documents

    def check(self, samples: Iterable[Sample]) -> None:
        if self._differing:
            raise _difference(self._differing)
        for sample in samples:
            allowed = _FREE_SECONDS + _MAX_SHARE * (time.monotonic() - self._began)
            if sample.place is not None and self._spent_seconds > allowed:
                continue
            before = time.thread_time()
            if _ids(self._reference.encode, sample.text, sample.parse) != sample.ids:
                self._differing = sample
                raise _difference(sample)
            self._spent_seconds += (time.thread_time() - before) * (sample.place is not None)


def _difference(sample: Sample) -> DataError:
    text = f"that begins {sample.text[:80]!r}"
    what = f"the test text {text}" if sample.place is None else f"the document {text} (in {sample.place})"
    if sample.is_fast:
        return DataError(
            f"fastokens and tokenizers give different ids for {what}. {WITHOUT_FASTOKENS}. That uses only tokenizers, "
            "and redoes the work that fastokens has done."
        )
    return DataError(
        f"a worker and the main process get different ids for {what}. Install the same version of tokenizers "
        "on all machines, and run the job again."
    )
