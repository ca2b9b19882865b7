"""One stream of tokens over many shards, and mixtures of such streams."""
