"""MLflow run logging, model registry and dashboard."""
