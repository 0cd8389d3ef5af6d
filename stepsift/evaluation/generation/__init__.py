"""Generating responses with a local model."""
