"""Generating answers on benchmarks and grading them."""
