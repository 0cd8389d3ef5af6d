"""Detecting which columns of a file hold what. To add a layout, see `detectors.py`."""
