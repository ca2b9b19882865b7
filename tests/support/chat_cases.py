"""Conversations in which every word says whose it is, and a comparison of what we make of them with transformers.

`python tests/support/chat_cases.py` prints the counts over all templates that the installed TRL ships.
"""

import collections
import copy
import importlib.util
import json
import re
import sys
from pathlib import Path

import numpy as np

from plast_uring.tokenizer import load
from plast_uring.tokenizer.chat import Chat, settings
from plast_uring.tokenizer.chat.encoding import ChatEncoder
from plast_uring.tokenizer.tokenizer_files import locate

# What looks like a marker in a template becomes a token of the tokenizer that is made for it.
MARKER = re.compile(
    r"<[|\uff5c][^<>\s'\"+{}]+>|<[\w/]+\|>|</?s>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|<end_of_utterance>"
)
ROLE_MARKERS = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # added, but not special


def user(n):
    return {"role": "user", "content": f"Question{n} here?"}


def answer(n, **more):
    return {"role": "assistant", "content": f"Answer{n} there.", **more}


def calls(*numbers):
    functions = {n: {"name": "get_weather", "arguments": {"city": f"Argument{n} Zürich <a>"}} for n in numbers}
    made = [{"id": f"call0000{n}", "type": "function", "function": function} for n, function in functions.items()]
    return {"role": "assistant", "content": "", "tool_calls": made}


def result(n):
    return {"role": "tool", "name": "get_weather", "tool_call_id": f"call0000{n}", "content": f"Result{n} sunny"}


SYSTEM = {"role": "system", "content": "System1 be brief."}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Schema1", "parameters": CITY}}]
SHAPES = {
    "one turn": {"messages": [user(1), answer(1)]},
    "system": {"messages": [SYSTEM, user(1), answer(1)]},
    "three turns": {"messages": [user(1), answer(1), user(2), answer(2), user(3), answer(3)]},
    "system and two turns": {"messages": [SYSTEM, user(1), answer(1), user(2), answer(2)]},
    "question last": {"messages": [user(1), answer(1), user(2)]},
    "reasoning": {
        "messages": [user(1), answer(1, reasoning_content="Earlier1"), user(2), answer(2, reasoning_content="Thought2")]
    },
    "tool": {"messages": [user(1), calls(1), result(1), answer(1)], "tools": TOOLS},
    "two tools": {
        "messages": [user(1), calls(1, 2), result(1), result(2), answer(1), user(2), answer(2)],
        "tools": TOOLS,
    },
}
_OURS, _OTHERS = (
    re.compile(r"(?:Answer|Argument|Thought|Earlier)\d"),
    re.compile(r"(?:Question|Result|System|Schema)\d"),
)


def templates():
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return {path.stem: path.read_text() for path in sorted(folder.glob("*.jinja"))}


def tokenizer_for(template):
    """A token for each byte, and the template's markers."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(sorted({*MARKER.findall(template), *ROLE_MARKERS, "<s>", "</s>"}))
    inner.add_tokens(TAGS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def forms(row):
    """As it is; with its content in parts; with arguments as JSON. Some templates take only one of the latter."""
    yield row["messages"]
    yield [message | {"content": [{"type": "text", "text": message["content"]}]} for message in row["messages"]]
    messages = copy.deepcopy(row["messages"])
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    yield messages


def reference(tokenizer, row):
    """The messages and their text, or why transformers has none with all of the row's words."""
    words = {*_OURS.findall(json.dumps(row)), *_OTHERS.findall(json.dumps(row))} - {"Earlier1"}
    outcome = "the template raises"
    for messages in forms(row):
        try:
            text = tokenizer.apply_chat_template(messages, tools=row.get("tools"), tokenize=False)
        except Exception:
            continue
        if all(word in text for word in words):
            return messages, text
        outcome = "the template drops data"
    return None, outcome


def judge(template):
    """For each shape: what became of it. All but a text that begins with WRONG is fine."""
    tokenizer = tokenizer_for(template)
    files = locate(tokenizer)
    ours = load(files, eos="auto")
    encoder = ChatEncoder(ours, settings.resolve(Chat(), files, ours, None), np.dtype(np.uint16))
    for name, row in SHAPES.items():
        messages, text = reference(tokenizer, row)
        encoded = encoder.encode([(copy.deepcopy(row), False)])
        if messages is None:
            yield name, text if encoded.refused else f"WRONG: accepted, though {text}"
        elif encoded.refused:
            yield name, f"refused: {encoded.refused[0].reason[:40]}"
        else:
            yield name, _compare(tokenizer, messages, row.get("tools"), text, encoded)


def _compare(tokenizer, messages, tools, text, encoded):
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    appended = [tokenizer.eos_token_id] * encoded.counts["rows_with_an_appended_eos"]
    if encoded.tokens.tolist() != ids + appended:
        return f"WRONG: other ids, for {tokenizer.decode(encoded.tokens)!r}"
    trained = tokenizer.decode(encoded.tokens[encoded.mask])
    if _OTHERS.search(trained) or _OURS.findall(trained) != _OURS.findall(text):
        return f"WRONG: trained on {trained!r}"
    if re.search(r"\{%-?\s*generation", tokenizer.chat_template):
        marked = tokenizer.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True)
        theirs = np.array(marked["assistant_masks"] + [0] * len(appended), bool)
        if tokenizer.decode(encoded.tokens[theirs & ~encoded.mask]).strip():
            return f"WRONG: less than its generation blocks, {trained!r}"
    elif wrong := _wrong_edge(tokenizer, messages, tools, text, encoded):
        return f"WRONG: {wrong} of {trained!r}"
    return "accepted"


def _wrong_edge(tokenizer, messages, tools, text, encoded):
    """Where the template leaves earlier turns as they are, rendering only those shows where an answer lies."""
    edges = np.flatnonzero(np.diff(encoded.mask, append=False)) + 1
    spans = np.reshape([len(tokenizer.decode(encoded.tokens[:edge])) for edge in edges], (-1, 2))
    answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    for number, (start, end) in zip(answers, spans, strict=True):
        before = tokenizer.apply_chat_template(messages[:number], tools, add_generation_prompt=True, tokenize=False)
        through = tokenizer.apply_chat_template(messages[: number + 1], tools, tokenize=False).rstrip()
        if text.startswith(before) and start != len(before):
            return "the start"
        if text.startswith(through) and through.endswith("</s>") and end > len(through):
            return "the end"
    return None


if __name__ == "__main__":
    outcomes = collections.Counter()
    for title, source in templates().items():
        for shape, outcome in judge(source):
            outcomes["for training" if title.endswith("_training") else "unmodified", outcome] += 1
            if "-v" in sys.argv and not outcome.startswith("the template") and outcome != "accepted":
                print(title, shape, outcome, sep="; ")
    print(
        len(templates()),
        "templates",
        *(f"{n:6} {kind}: {what}" for (kind, what), n in sorted(outcomes.items())),
        sep="\n",
    )
