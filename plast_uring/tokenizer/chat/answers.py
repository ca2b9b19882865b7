"""Finding what the model must write: from the end of the generation prompt through the token that ends the turn.

There are three methods. Each gives the spans of every answer by its message's number, or None if it cannot be sure.
A stretch is the text that one round of the template's loop over the messages wrote (see `sandbox.py`).
"""

import bisect
import contextlib
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from . import probes
from .conversations import ASSISTANT, Message, Refused
from .markers import Markers
from .probes import Turn
from .sandbox import Rendered, Span

Render = Callable[[list[Message], bool], Rendered]  # the flag asks for the generation prompt
Answers = dict[int, list[Span]]
_BLANK = re.compile(r"\s*")
_QUESTION, _ANSWER, _CALL = Turn("user"), Turn(ASSISTANT), Turn(ASSISTANT, content=False, calls=1)


class Job(NamedTuple):
    messages: list[Message]
    answers: list[int]  # all of the assistant's messages
    rendered: Rendered
    render: Render


class AnswerFinder:
    """For one template and one set of its variables. It learns from probes how an answer begins and ends."""

    def __init__(self, render: Render, markers: Markers) -> None:
        self._marker = markers.pattern
        # Prompts are compared in whole markers, tags and words: `<think>` and `<tool_call>` have nothing in common.
        self._atom = re.compile(rf"{markers.pattern.pattern}|<[^<>\s]+>|\w+|.", re.DOTALL)
        self._prompts = self._generation_prompts(render)
        self._header = self._shortest_header(render)  # what every answer has of the generation prompt
        last, after_last = _closing(render, [_QUESTION, _ANSWER])
        self._closings = last, last  # the text after an answer's content: in mid-conversation, and at the end
        with contextlib.suppress(Refused):
            self._closings = _closing(render, [_QUESTION, _ANSWER] * 2, last)[0], last
        self.ends_last_answer = bool(last.strip() or self._marker.search(after_last))

    def by_generation_blocks(self, job: Job) -> Answers | None:
        """The template's own `{% generation %}` blocks."""
        text, stretches, generated = job.rendered
        blocks = [(start, end) for start, end in generated if text[start:end].strip()]
        found: Answers = {number: [] for number in job.answers}
        if len(blocks) == len(job.answers):
            found = {number: [block] for number, block in zip(job.answers, blocks, strict=True)}
        elif job.answers and all(number in stretches for number in job.answers):
            starts = [stretches[number][0][0] for number in job.answers]
            for block in blocks:
                found[job.answers[max(0, bisect.bisect(starts, block[0]) - 1)]].append(block)
        if not all(found.values()):
            return None
        for number, spans in found.items():
            start, end = spans[-1]
            # The block may have the marker of the next turn, if that is what the model stops on.
            is_whole = not self._closing(job, number).strip() and len(spans) > 1
            spans[-1] = start, (None if is_whole else self._end(job, number, start, end)) or _stripped(text, start, end)
        return found

    def by_tracing(self, job: Job) -> Answers | None:
        """An answer is what one round of a loop wrote. If the next message wrote nothing, its text may be in there."""
        stretches = job.rendered.stretches
        found: Answers = {}
        for number in job.answers:
            if len(stretches.get(number, ())) != 1 or (number + 1 < len(job.messages) and number + 1 not in stretches):
                return None
            if (span := self._within(job, number, *stretches[number][0])) is None:
                return None
            found[number] = [span]
        return found

    def by_prefixes(self, job: Job) -> Answers | None:
        """Render up to each answer, and through it. That holds only if the template does not rewrite earlier turns."""
        try:
            spans = {number: self._between_prefixes(job, number) for number in job.answers}
        except Refused:
            return None
        found = {number: [span] for number, span in spans.items() if span}
        return found if len(found) == len(spans) else None

    def _between_prefixes(self, job: Job, number: int) -> Span | None:
        text, through = job.rendered.text, job.render(job.messages[: number + 1], False).text.rstrip()
        if not text.startswith(through):
            return None
        prompted = job.render(job.messages[:number], True).text
        if through.startswith(prompted):
            if self._header and through[len(prompted) :].lstrip().startswith(self._header):
                return None
            stop = self._end(job, number, len(prompted), len(through))
            return None if stop is None else (len(prompted), stop)
        before = job.render(job.messages[:number], False).text  # the prompt has more than the answer begins with
        return self._within(job, number, len(before), len(through)) if through.startswith(before) else None

    def _within(self, job: Job, number: int, start: int, end: int) -> Span | None:
        """The answer in a stretch that has its whole turn."""
        text = job.rendered.text
        if number == 0 or job.messages[number - 1]["role"] not in ("tool", ASSISTANT):  # else the turn may go on
            if (header := text.find(self._header, start, end)) < 0:
                return None
            start = header if text[start:header].strip() else start
        start = self._after_prompt(text, start, end)
        stop = self._end(job, number, start, end)
        return None if stop is None else (start, stop)

    def _generation_prompts(self, render: Render) -> list[tuple[str, list[str]]]:
        """The generation prompts that the template writes after a question or a tool's result, with their atoms."""
        prompts = set()
        for turns in ([_QUESTION], [_QUESTION, _CALL, Turn("tool")]):
            messages = probes.make(turns, False).messages
            with contextlib.suppress(Refused):
                (text, stretches, _), without = render(messages, True), render(messages, False).text
                if stretches:
                    prompts.add(text[max(spans[-1][1] for spans in stretches.values()) :])
                pairs = itertools.zip_longest(self._atom.findall(text), self._atom.findall(without), fillvalue="")
                prompts.add("".join(atom for atom, _ in itertools.dropwhile(lambda pair: pair[0] == pair[1], pairs)))
        return [(prompt, self._atom.findall(prompt)) for prompt in sorted({p.lstrip() for p in prompts}) if prompt]

    def _shortest_header(self, render: Render) -> str:
        headers = []
        for turns in ([_ANSWER, _QUESTION, _ANSWER], [Turn(ASSISTANT, reasoning=True)], [_CALL], [_ANSWER]):
            with contextlib.suppress(Refused):
                text, stretches, _ = render(probes.make([_QUESTION, *turns], False).messages, False)
                for start, end in stretches.get(1, ()):
                    headers.append(text[start : self._after_prompt(text, start, end)].strip())
        return min(filter(None, headers), key=len, default="")

    def _after_prompt(self, text: str, start: int, end: int) -> int:
        """The place in this stretch where the generation prompt ends and the answer begins."""
        best, first = start, _after_blanks(text, start, end)
        for prompt, atoms in self._prompts:
            at = first
            if text.startswith(prompt, at, end) and not prompt[-1].isalnum():
                at += len(prompt)
            else:
                for atom in atoms:
                    if not (found := self._atom.match(text, at, end)) or found[0] != atom:
                        break
                    at = found.end()
            best = max(best, at) if at > first else best
        return best

    def _closing(self, job: Job, number: int) -> str:
        return self._closings[number + 1 == len(job.messages)]

    def _end(self, job: Job, number: int, start: int, end: int) -> int | None:
        """After the marker that ends the stretch. Without one, the model stops on the marker that follows."""
        text, closing = job.rendered.text, self._closing(job, number).rstrip()
        last = _stripped(text, start, end)
        if closing and text.endswith(closing, start, last):
            markers = list(self._marker.finditer(closing))
            return last - len(closing) + markers[-1].end() if markers else last
        if closing and any(found.end() == last for found in self._marker.finditer(text, start, last)):
            return last
        following = self._marker.match(text, _after_blanks(text, last, len(text)))
        return following.end() if following else None


Method = Callable[[AnswerFinder, Job], Answers | None]
METHODS: tuple[Method, ...] = AnswerFinder.by_generation_blocks, AnswerFinder.by_tracing, AnswerFinder.by_prefixes


def _closing(render: Render, turns: list[Turn], untraced: str | None = None) -> tuple[str, str]:
    """What follows the first answer's content: within its stretch, and in all."""
    probe = probes.make(turns, False)
    text, stretches, _ = render(probe.messages, False)
    word = probe.words[1].text
    rest = text.partition(word)[2]
    if 1 not in stretches:
        return rest if untraced is None else untraced, rest
    return text[slice(*stretches[1][-1])].partition(word)[2], rest


def _stripped(text: str, start: int, end: int) -> int:
    while end > start and text[end - 1].isspace():
        end -= 1
    return end


def _after_blanks(text: str, start: int, end: int) -> int:
    blanks = _BLANK.match(text, start, end)
    return blanks.end() if blanks else start
