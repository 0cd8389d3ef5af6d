"""Scoring a pool: shards, workers, executors and the signal cache."""
