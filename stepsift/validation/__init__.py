"""The Great Expectations suite that traces and their spans must pass."""
