"""What a run's artifacts say, as plain data: metrics, drift, coverage, and the decisions about single traces."""
