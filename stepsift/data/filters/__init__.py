"""Deduplication and decontamination filters."""
