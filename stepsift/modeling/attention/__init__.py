"""Attention over packs. `interface` defines the protocol, and `selector` chooses a backend."""
