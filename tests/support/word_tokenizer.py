"""A tiny tokenizer of whole words, written as its files."""

import json

VOCABULARY = {"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4, "</": 5, "s": 6, ">": 7}


def special(name):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": VOCABULARY[name], "content": name, "special": True, **flags}


def write_tokenizer(folder, configs=None, adds_bos=False, extra_words=0, **changes):
    text, bos = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<s>", "type_id": 0}}
    template = {
        "type": "TemplateProcessing",
        "single": [bos, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
    }
    template["special_tokens"] = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    words = VOCABULARY | {f"w{i}": i for i in range(8, 8 + extra_words)}
    definition = {
        "version": "1.0",
        "added_tokens": [special("<s>"), special("</s>")],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": template if adds_bos else None,
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "<unk>"},
    }
    folder.mkdir(exist_ok=True)
    configs = {"tokenizer_config.json": {"eos_token": "</s>"}} if configs is None else configs
    for name, content in {"tokenizer.json": definition | changes, **configs}.items():
        (folder / name).write_text(json.dumps(content))
    return folder
