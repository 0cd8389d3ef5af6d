"""The forward pass: from tokens to log-probabilities, entropies, ranks, gradient cosines and embeddings."""
