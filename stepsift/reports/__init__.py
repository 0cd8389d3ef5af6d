"""Rendering of `analysis`' results, for the terminal, Markdown and HTML."""
