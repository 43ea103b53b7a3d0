"""Runs the trials of one search in several processes. The script's own has the oracle."""
