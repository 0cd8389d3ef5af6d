"""Finding the files of a pool and reading their rows, whatever the format."""
