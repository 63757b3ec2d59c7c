"""Atomic writes, digests, the cache, the output manifest, the run directory and its migrations."""
