"""Shards that cannot be read where they lie: they are fetched or decoded into the cache, a block at a time."""
