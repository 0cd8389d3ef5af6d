"""One module for each selection method."""
