"""Run records, the DVC store, diffs and clean-up."""
