"""Our format: some files for each shard, the tokenizer, and a manifest that is written last."""

from .folder import TOKENIZER_FILE, install, is_own_file, is_shard_file, leftovers, shard_name, stage
from .manifest import INDEX, MASK, TOKENS, Manifest, ShardEntry
from .reader import NAME, describe, shards
from .writer import ShardWriter

__all__ = [
    "INDEX",
    "MASK",
    "NAME",
    "TOKENIZER_FILE",
    "TOKENS",
    "Manifest",
    "ShardEntry",
    "ShardWriter",
    "describe",
    "install",
    "is_own_file",
    "is_shard_file",
    "leftovers",
    "shard_name",
    "shards",
    "stage",
]
