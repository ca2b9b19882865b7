"""A small chat model's tokenizer files, and a way to read what is trained on."""

import itertools
import json

import numpy as np
from helpers import needs

MARKERS = {"<s>": True, "</s>": True, "<|start|>": True, "<|end|>": True, "<|user|>": False, "<think>": False}
MARKERS |= {"</think>": False, "<table>": False}  # with whether each is special. No template spells the last
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{{ '\\n' }}{% endif %}"
    "{% for m in messages %}<|start|>{{ '<|user|>' if m.role == 'user' else m.role }}{{ '\\n' }}"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHER = [byte for byte in range(256) if byte not in _VISIBLE]
_LETTERS = [chr(byte if byte in _VISIBLE else 256 + _OTHER.index(byte)) for byte in range(256)]
_MERGED = [b"\n\n", b" a"]
_PIECES = [*(bytes([byte]) for byte in range(256)), *_MERGED, *(f"{{{marker}}}".encode() for marker in MARKERS)]


def write_chat_tokenizer(folder, swallows_blanks=False, **config):
    """A token for each byte, two merges, and the markers."""
    merges = [[_LETTERS[byte] for byte in pair] for pair in _MERGED]
    vocabulary = {piece: number for number, piece in enumerate([*_LETTERS, *map("".join, merges)])}
    flags = {"single_word": False, "lstrip": False, "rstrip": swallows_blanks, "normalized": False}
    added = enumerate(MARKERS.items(), len(vocabulary))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": marker, "special": special, **flags} for i, (marker, special) in added],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": list(map(" ".join, merges))},
    }
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE} | config
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_chat_model(folder):
    """A tiny Llama with that tokenizer."""
    torch, transformers = needs("torch"), needs("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=300, initializer_range=0.2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return write_chat_tokenizer(folder, tokenizer_class="PreTrainedTokenizerFast", bos_token="<s>")


def marked(tokens, mask):
    """The text, with each added token in braces, and what is trained on in « and »."""
    runs = itertools.groupby(zip(tokens, mask, strict=True), lambda pair: pair[1])
    texts = [(trained, b"".join(_PIECES[token] for token, _ in run).decode()) for trained, run in runs]
    return "".join(f"«{text}»" if trained else text for trained, text in texts)


def stored(folder):
    """Each document's tokens and mask, from the files as docs/formats.md describes them."""
    content = json.loads((folder / "manifest.json").read_text())
    for shard in content["shards"]:
        tokens = np.fromfile(folder / f"{shard['name']}.bin", content["dtype"])
        bits = np.unpackbits(np.fromfile(folder / f"{shard['name']}.mask", np.uint8), bitorder="little")
        ends = np.cumsum(np.fromfile(folder / f"{shard['name']}.idx", np.int32, shard["documents"], offset=34))
        yield from zip(np.split(tokens, ends)[:-1], np.split(bits.astype(bool), ends)[:-1], strict=True)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(*contents, **fields):
    """A row in which the user and the assistant take turns. A content may be a whole message."""
    roles = itertools.cycle(("user", "assistant"))
    turns = [{"role": next(roles)} | (turn if isinstance(turn, dict) else {"content": turn}) for turn in contents]
    return {"messages": turns, **fields}
