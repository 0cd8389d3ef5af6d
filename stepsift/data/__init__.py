"""Reading pools and benchmarks, filtering traces, and exporting subsets."""
