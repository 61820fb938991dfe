"""Reads the text files that users write. It depends on nothing but errors and units."""
