"""One template: a conversation's text and the spans that are trained on, or the reason why there are none."""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from . import probes
from .answers import METHODS, AnswerFinder, Answers, Job, Method, Render
from .conversations import ASSISTANT, Conversation, Message, Refused
from .markers import Markers
from .probes import Probe, Turn, Word
from .sandbox import Rendered, Renderer, Span

_KEPT_PLANS = 4096
_OTHER_TEMPLATE = "pass another template as Chat(template=...) (--chat-template)"
_ROLE_NAMES = {ASSISTANT: "an answer", "tool": "a tool's result"}


class Marked(NamedTuple):
    text: str
    spans: list[Span]
    dropped_reasoning: int = 0  # messages before the last whose reasoning the template leaves out
    appended_eos: bool = False


class _Form(NamedTuple):
    """How the template wants its messages. Most take neither of these."""

    parts: bool  # content as a list of parts
    json_arguments: bool  # a call's arguments as a string


class _Plan(NamedTuple):
    """What the probe of a shape has shown."""

    form: _Form
    finder: AnswerFinder
    method: Method | None  # the first that was right for the probe; None where all tokens are trained on
    dropped_reasoning: int


class Template:
    def __init__(self, renderer: Renderer, markers: Markers, train_on: str, eos: str | None) -> None:
        self._renderer, self._markers, self._train_on, self._eos = renderer, markers, train_on, eos
        self._plan = functools.lru_cache(_KEPT_PLANS)(self._make_plan)
        self._finder = functools.lru_cache(_KEPT_PLANS)(self._make_finder)

    def mark(self, conversation: Conversation) -> Marked:
        trained = conversation.answers[-1:] if self._train_on == "last" else conversation.answers
        if self._train_on == "all" and conversation.has_weight_0:
            raise Refused("an answer has the weight 0, and train_on is 'all'", "Remove the weight, or train on answers")
        if not conversation.messages or not (trained or self._train_on == "all"):
            raise Refused("it has no answer to train on", "Give it a message of the role 'assistant', or remove it")
        variables = json.dumps(conversation.variables) if conversation.variables else "{}"
        plan = self._plan(probes.shape(conversation.messages), conversation.tools is not None, variables)
        if isinstance(plan, Refused):
            raise Refused(plan.reason, plan.remedy)
        render = functools.partial(self._render, plan.form, conversation.tools, conversation.variables)
        job, appended = self._job(conversation.messages, render, plan.finder)
        text = job.rendered.text
        if plan.method is None:
            return Marked(text, [(0, len(text))], plan.dropped_reasoning, appended)
        if (found := plan.method(plan.finder, job)) is None:
            raise _not_found()
        return Marked(text, [span for number in trained for span in found[number]], plan.dropped_reasoning, appended)

    def _render(
        self, form: _Form, tools: Any, variables: Mapping[str, Any], messages: list[Message], prompt: bool
    ) -> Rendered:
        if any(form):
            messages = [_in_form(message, form) for message in messages]
        try:
            return self._renderer.render(messages, tools, variables, prompt)
        except MemoryError:
            raise
        except Exception as error:
            reason = f"the chat template fails on it ({str(error).strip()[:300] or type(error).__name__})"
            raise Refused(reason, f"Fix it, or {_OTHER_TEMPLATE}") from None

    def _job(self, messages: list[Message], render: Render, finder: AnswerFinder) -> tuple[Job, bool]:
        """Rendered, and whether an EOS had to be put after the last answer."""
        rendered = render(messages, False)
        if needs_eos := messages[-1]["role"] == ASSISTANT and not finder.ends_last_answer:
            if self._eos is None:
                raise Refused(
                    "the chat template writes no token after the last answer",
                    "Pass the token that the model should stop on as eos",
                )
            rendered = rendered._replace(text=rendered.text + self._eos)
        answers = [number for number, message in enumerate(messages) if message["role"] == ASSISTANT]
        return Job(messages, answers, rendered, render), needs_eos

    def _make_finder(self, variables: str) -> tuple[AnswerFinder, bool]:
        """The finder for these variables, and whether the template needs content as a list of parts."""
        probe = probes.make([Turn("user"), Turn(ASSISTANT)], False)
        failures = []
        for parts in (False, True):
            render = functools.partial(self._render, _Form(parts, False), None, json.loads(variables))
            try:
                _dropped_reasoning(probe, render(probe.messages, False).text)
                return AnswerFinder(render, self._markers), parts
            except Refused as failure:
                failures.append(failure)
        raise failures[0]

    def _make_plan(self, shape: tuple[tuple[Any, ...], ...], has_tools: bool, variables: str) -> _Plan | Refused:
        probe = probes.make([Turn(*turn) for turn in shape], has_tools)
        failures = []
        for json_arguments in (False, True):
            try:
                finder, parts = self._finder(variables)
                form = _Form(parts, json_arguments)
                render = functools.partial(self._render, form, probe.tools, json.loads(variables))
                job, _ = self._job(probe.messages, render, finder)
            except Refused as failure:
                failures.append(failure)
                continue
            try:
                dropped = _dropped_reasoning(probe, job.rendered.text)
                return _Plan(form, finder, None if self._train_on == "all" else _method(probe, job, finder), dropped)
            except Refused as failure:
                return failure.with_traceback(None)
        return failures[0].with_traceback(None)


def _in_form(message: Message, form: _Form) -> Message:
    if form.parts and "content" in message:
        message = message | {"content": [{"type": "text", "text": message["content"]}]}
    if form.json_arguments and "tool_calls" in message:
        calls = [call | {"function": _with_json_arguments(call["function"])} for call in message["tool_calls"]]
        message = message | {"tool_calls": calls}
    return message


def _with_json_arguments(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _dropped_reasoning(probe: Probe, text: str) -> int:
    """Many templates keep only the last turn's reasoning, on purpose. Any other loss is refused."""
    lost = [word for word in probe.words if word.text not in text]
    for word in lost:
        if not word.is_reasoning or word.message == len(probe.messages) - 1:
            raise Refused(
                f"the chat template would drop {_describe(word, probe)}", f"Remove that, or {_OTHER_TEMPLATE}"
            )
    return len({word.message for word in lost})


def _describe(word: Word, probe: Probe) -> str:
    if word.message is None:
        return "its tools"
    role = probe.messages[word.message]["role"]
    return f"the {word.field} of message {word.message + 1}, {_ROLE_NAMES.get(role, f'of the role {role!r}')}"


def _method(probe: Probe, job: Job, finder: AnswerFinder) -> Method:
    for method in METHODS:
        if (found := method(finder, job)) is not None and _is_right(found, probe, job.rendered.text):
            return method
    raise _not_found()


def _is_right(found: Answers, probe: Probe, text: str) -> bool:
    """Whether each answer's spans have all its words that were written, and no others."""
    for number, spans in found.items():
        inside = probes.words_in("\n".join(text[start:end] for start, end in spans))
        if inside != {word.text for word in probe.words if word.message == number and word.text in text}:
            return False
    return True


def _not_found() -> Refused:
    return Refused(
        "cannot tell where its answers begin and end in what the chat template writes",
        f"Put {{% generation %}} and {{% endgeneration %}} around them in the template, or {_OTHER_TEMPLATE}",
    )
