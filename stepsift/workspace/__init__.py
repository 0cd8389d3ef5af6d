"""A directory with params.yaml and dvc.yaml, and the state kept beside them."""
