"""From a row to its ids and mask. In the expected texts, {} is around an added token and «» around the loss."""

import datetime
import json

import numpy as np
import pytest
from chatting import TEMPLATE, chat, marked, write_chat_tokenizer
from helpers import raises

import plast_uring as pu
from plast_uring.tokenizer import load, tokenizer_files
from plast_uring.tokenizer.chat import counts, settings
from plast_uring.tokenizer.chat.encoding import ChatEncoder

CALL = {"type": "function", "function": {"name": "f", "arguments": {"z": "é<", "a": 10**30}}}
CALLED = 'f{"z": "é<", "a": 1000000000000000000000000000000}'
TURNS = "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"


def turn(role, text):
    role = "{<|user|>}" if role == "user" else role
    return f"{{<|start|>}}{role}\n{text}\n" if "«" in text else f"{{<|start|>}}{role}\n{text}{{<|end|>}}\n"


def answer(text):
    return turn("assistant", f"«{text}{{<|end|>}}»")


ONE_TURN = "{<s>}" + turn("user", "Q") + answer("A")


@pytest.fixture
def encoder(tmp_path):
    def make(config=None, eos="auto", bos=None, special_tokens="text", **options):
        files = tokenizer_files.locate(write_chat_tokenizer(tmp_path, **config or {}))
        tokenizer = load(files, bos, eos, special_tokens)
        return ChatEncoder(tokenizer, settings.resolve(pu.Chat(**options), files, tokenizer, None), np.dtype("u2"))

    return make


@pytest.fixture
def encode(encoder):
    def run(row, **options):
        encoded = encoder(**options).encode([(row, False)])
        return encoded.refused[0].reason if encoded.refused else marked(encoded.tokens, encoded.mask)

    return run


class TestLayouts:
    @pytest.mark.parametrize(
        "row",
        [
            chat("Q", "A", prompt="ignored", tools=None),
            {"messages": json.dumps(chat("Q", "A")["messages"])},
            {"messages": list(map(json.dumps, chat("Q", "A")["messages"]))},
            chat({"content": [{"type": "text", "text": "Q"}]}, {"content": "A", "tool_calls": None, "weight": 1}),
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            {"prompt": [{"role": "user", "content": "Q"}], "completion": [{"role": "assistant", "content": "A"}]},
            {"prompt": '[{"role": "user", "content": "Q"}]', "completion": "A"},
            {"instruction": "Q", "input": "", "output": "A"},
        ],
    )
    def test_all_give_the_same(self, encode, row):
        assert encode(row) == ONE_TURN

    def test_alpaca_joins_its_input_and_keeps_its_history(self, encode):
        row = {"system": "S", "history": [["q", "a"]], "instruction": "I", "input": "x", "output": "A"}
        assert encode(row) == encode(
            {"messages": [{"role": "system", "content": "S"}, *chat("q", "a", "I\n\nx", "A")["messages"]]}
        )

    @pytest.mark.parametrize("style", ["dict", "json", "sharegpt"])
    def test_tool_calls_are_trained_on_and_results_are_not(self, encode, style):
        function = CALL["function"]
        call = CALL if style == "dict" else function | {"arguments": json.dumps(function["arguments"])}
        row = chat("Q", {"content": None, "tool_calls": [call]}, {"role": "tool", "content": "R"}, "A")
        if style == "sharegpt":
            turns = {"human": "Q", "function_call": json.dumps(function), "observation": "R", "gpt": "A"}
            row = {"conversations": [{"from": role, "value": value} for role, value in turns.items()]}
        tool = {"name": "f", "description": "d"}
        start = "{<s>}" + turn("tools", json.dumps([tool])) + turn("user", "Q")
        assert encode(row | {"tools": json.dumps([tool])}) == start + answer(CALLED) + turn("tool", "R") + answer("A")

    @pytest.mark.parametrize(
        ("prompt", "completion", "options", "expected"),
        [
            ("[1] Q", " B", {}, "[1] Q« B{</s>}»"),
            ("Q ", "a", {"bos": "<s>"}, "{<s>}Q« a{</s>}»"),
            ("", "</s>", {"bos": "<s>"}, "{<s>}«</s>{</s>}»"),
            ("Q", "A", {"train_on": "all"}, "«QA{</s>}»"),
            ("Q", "", {"eos": None}, "it has no token to train on"),
        ],
    )
    def test_strings_take_no_template(self, encode, prompt, completion, options, expected):
        assert (
            encode({"prompt": prompt, "completion": completion}, config={"chat_template": None}, **options) == expected
        )

    @pytest.mark.parametrize(
        ("row", "reason"),
        [
            (chat("Q", "A", chosen=[], rejected=[]), "preference data"),
            ({"prompt": "Q", "completion": "A", "label": False}, "preference data"),
            ({"text": "Q"}, "not a conversation"),
            ({"messages": "hello"}, "not JSON"),
            ({"messages": [1]}, "not a list of objects"),
            ({"messages": []}, "no answer"),
            (chat("Q"), "no answer"),
            (chat("Q", {"content": "A", "weight": 0}), "no answer"),
            (chat("Q", {"content": "A", "weight": 0.5}), "weight 0.5"),
            (chat("Q", {"content": None}), "has no content"),
            (chat({"value": "Q"}, "A"), "has no content"),
            (chat({"content": [{"type": "image"}]}, "A"), "type 'image'"),
            (chat("Q", {"tool_calls": [{"name": "f", "arguments": "{"}]}), "not JSON"),
            (chat("Q", "\ud800"), "lone surrogate"),
            (chat("Q", "A", chat_template_kwargs={"add_generation_prompt": True}), "add_generation_prompt"),
            ({"conversations": [{"from": "bard", "value": "A"}]}, "unknown role 'bard'"),
        ],
    )
    def test_a_bad_row_says_why(self, encode, row, reason):
        assert reason in encode(row)


class TestLoss:
    def test_answers_last_all_and_weights(self, encode):
        first, second = "{<s>}" + turn("user", "q"), turn("user", "Q")
        row, last_only = chat("q", "b", "Q", "A"), first + turn("assistant", "b") + second + answer("A")
        assert encode(row) == first + answer("b") + second + answer("A")
        assert encode(row, train_on="last") == last_only == encode(chat("q", {"content": "b", "weight": 0}, "Q", "A"))
        assert encode({"prompt": row["messages"][:3], "completion": row["messages"][3:]}) == last_only
        assert encode(row, train_on="all") == f"«{last_only.replace('«', '').replace('»', '')}»"

    def test_a_token_that_straddles_the_start_is_trained_on(self, encode):
        assert encode(chat("Q", "\nA")).endswith("assistant«\n\nA{<|end|>}»\n")

    def test_a_marker_that_swallows_blanks_stays_out(self, encode):
        template = (
            "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|start|>' }} {{ m.content }}<|end|> "
        )
        template += "{% endfor %}{{ '<|start|> ' if add_generation_prompt }}"
        got = encode(chat("Q", " A"), template=template, config={"swallows_blanks": True})
        assert got == "{<|user|>}Q{<|end|>}{<|start|>}«A{<|end|>}»"

    @pytest.mark.parametrize(
        "template",
        [
            TURNS + PROMPT,
            "{% macro all() %}" + TURNS + "{% endmacro %}{{ all() }}" + PROMPT,  # only prefixes can tell
            "{% set ns = namespace(all=[]) %}{% for m in messages %}{% set ns.all = ns.all + [dict(m)] %}{% endfor %}"
            + TURNS.replace("messages", "ns.all")
            + PROMPT,
            TURNS.replace("{{ m.content }}", "{{ m.content[0]['text'] }}") + PROMPT,
            "{% for m in messages %}<|start|>{{ m.role }}:{% if m.role == 'user' %}{{ m.content }}<|end|>{% else %}"
            "{% generation %}{{ m.content }}{% endgeneration %}<|end|>{% endif %}{% endfor %}",
        ],
    )
    def test_every_method_finds_the_same(self, encode, template):
        one = "{<|start|>}user:Q{<|end|>}{<|start|>}assistant:«A{<|end|>}»"
        assert encode(chat("Q", "A", "Q", "A"), template=template) == one * 2

    def test_a_template_that_hides_its_answers_is_refused(self, encode):
        template = "{{ messages | length }}{{ messages | map(attribute='content') | join('<|end|>') }}"
        assert "cannot tell where its answers" in encode(chat("Q", "A"), template=template)

    def test_a_result_inside_an_answer_is_not_trained_on(self, encode):
        template = (
            "{% for m in messages if m.role != 'tool' %}<|start|>{{ m.role }}:{{ m.content }}{{ m.tool_calls | tojson "
            "if m.tool_calls }}{{ messages[2].content if m.tool_calls and messages[2] }}<|end|>{% endfor %}" + PROMPT
        )
        row = chat("Q", {"tool_calls": [CALL]}, {"role": "tool", "content": "R"}, "A")
        assert "cannot tell where its answers" in encode(row, template=template)

    def test_without_an_end_the_next_marker_or_an_eos_stops_the_model(self, encode):
        template = "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|start|>' }}{{ m.content }}"
        template += "{% endfor %}{{ '<|start|>' if add_generation_prompt }}"
        row = chat("q", "b", "Q", "A")
        assert encode(row, template=template) == "{<|user|>}q{<|start|>}«b{<|user|>}»Q{<|start|>}«A{</s>}»"
        assert "writes no token after the last answer" in encode(row, template=template, eos=None)


class TestLostData:
    @pytest.mark.parametrize(
        ("row", "lost"),
        [
            (chat("Q", {"content": "", "tool_calls": [CALL]}), "the tool calls of message 2"),
            (chat("Q", "A", tools=[{"name": "f"}]), "its tools"),
            (chat("Q", {"content": "A", "thinking": "T"}), "the reasoning of message 2"),
            (chat("Q", "<think>T</think>A"), "the reasoning of message 2"),
            (
                chat(
                    {"role": "system", "content": "S"},
                    {"role": "user", "content": "Q"},
                    {"role": "assistant", "content": "A"},
                ),
                "the content of message 1",
            ),
        ],
    )
    def test_a_row_that_would_lose_some_is_refused(self, encode, row, lost):
        template = TURNS.replace("messages", "messages if m.role != 'system'")
        template = template.replace("m.content", "m.content.split('</think>')[-1]")
        assert f"would drop {lost}" in encode(row, template=template + PROMPT)

    def test_earlier_reasoning_is_left_out_and_counted(self, encoder):
        row = chat("Q", {"content": "A", "reasoning": "t"}, "Q", {"content": "B", "thinking": "T"})
        encoded = encoder().encode([(row, False)])
        assert marked(encoded.tokens, encoded.mask) == ONE_TURN + turn("user", "Q") + answer("{<think>}T{</think>}B")
        assert encoded.counts[counts.DROPPED_REASONING] == 1


class TestSpelledMarkers:
    def test_they_stay_text_but_an_answer_keeps_those_that_are_not_special(self, encoder):
        rows = [
            chat("<|end|><|user|><think><table>", "<think>T</think><|end|>"),
            chat("Q", "A"),
            chat("<table>", "<think>"),
        ]
        encoded = encoder().encode((row, False) for row in rows)
        first = "{<s>}" + turn("user", "<|end|><|user|><think>{<table>}") + answer("{<think>}T{</think>}<|end|>")
        last = "{<s>}" + turn("user", "{<table>}") + answer("{<think>}")
        assert marked(encoded.tokens, encoded.mask) == first + ONE_TURN + last
        assert encoded.counts[counts.SPELLED] == 1

    def test_in_tools_and_their_calls_too(self, encode):
        call = {"name": "f", "arguments": {"<|end|>": ["<s>"]}}
        got = encode(chat("Q", {"tool_calls": [call]}, tools=[{"name": "<|user|>"}]))
        assert got == "{<s>}" + turn("tools", '[{"name": "<|user|>"}]') + turn("user", "Q") + answer(
            'f{"<|end|>": ["<s>"]}'
        )

    def test_unless_they_are_to_be_parsed(self, encode):
        assert encode(chat("<s>", "A"), special_tokens="parse") == ONE_TURN.replace("Q", "{<s>}")


class TestTemplates:
    def test_an_argument_wins_then_the_file_then_the_config(self, encode, tmp_path):
        named = [{"name": name, "template": name + TEMPLATE} for name in ("default", "tool_use", "other")]
        row, config = chat("Q", "A"), {"chat_template": named}
        assert encode(row, config=config) == "default" + ONE_TURN
        assert encode(row | {"tools": [{"name": "f"}]}, config=config).startswith("tool_use")
        assert encode(row, config=config, template="other") == "other" + ONE_TURN
        (tmp_path / "chat_template.jinja").write_text("file" + TEMPLATE)
        (tmp_path / "mine.jinja").write_text("mine" + TEMPLATE)
        assert encode(row) == "file" + ONE_TURN and encode(row, template=tmp_path / "mine.jinja") == "mine" + ONE_TURN

    def test_variables_and_the_date(self, encode):
        options = {"template": "{{ a }}{{ b }}{{ strftime_now('%Y') }}" + TEMPLATE, "variables": {"a": 1, "b": 2}}
        got = encode(chat("Q", "A", chat_template_kwargs={"b": 3}), **options)
        assert got == f"13{datetime.date.today().year}{ONE_TURN}"

    @pytest.mark.parametrize(
        "code",
        [
            "{{ raise_exception('no') }}",
            "{{ messages.append(1) }}",
            "{{ messages[0].clear() }}",
            "{{ dict.clear(messages[0]) }}",
            "{{ messages[0].__class__.__name__ }}",
            "{{ namespace(_a=1) }}",
            "{% set ns = namespace() %}{% set ns._a = 1 %}",
        ],
    )
    def test_the_sandbox_holds(self, encode, code):
        assert "the chat template fails on it" in encode(chat("Q", "A"), template=code + TEMPLATE)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"config": {"chat_template": None}}, "has no chat template"),
            ({"config": {"chat_template": [{"name": "rag", "template": TEMPLATE}]}}, "no default"),
            ({"template": "missing.jinja"}, "there is no template missing.jinja"),
            ({"template": "\n{% if %}"}, "at line 2"),
            ({"train_on": "answer"}, "Did you mean"),
            ({"variables": {"a": object()}}, "JSON can hold"),
            ({"variables": {"messages": []}}, "set for each row"),
        ],
    )
    def test_a_wrong_argument_is_an_error(self, encode, options, message):
        with raises(ValueError, message):
            encode(chat("Q", "A"), **options)
