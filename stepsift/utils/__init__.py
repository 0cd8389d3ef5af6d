"""Storage, caching, subprocess, logging and redaction utilities."""
