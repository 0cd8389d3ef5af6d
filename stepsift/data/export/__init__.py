"""Subset export."""
