"""Step segmentation, chat templates and token spans."""
