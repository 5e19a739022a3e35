"""Reads a run, finished or still being written."""
