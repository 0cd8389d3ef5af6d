"""Answer extraction and comparison, for voting, filtering and evaluation."""
