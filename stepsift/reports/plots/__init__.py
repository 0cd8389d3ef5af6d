"""The report's plots, as SVG text. Equal numbers give equal bytes."""
