"""Transforms that make a network cheaper: pruning, factorization and quantization."""
