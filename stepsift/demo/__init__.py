"""A seeded generator of word problems and candidate solutions."""
