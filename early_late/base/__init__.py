"""Errors, files, the console and randomness, for every other folder."""
