"""Executors that score shards locally or on Ray."""
