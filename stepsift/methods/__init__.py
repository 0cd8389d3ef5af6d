"""From stored signals to scores, and from scores to a subset."""
