"""Fine-tuning, for the warm-up of the scorer and for the arms of a study."""
