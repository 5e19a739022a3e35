"""Writes a run, so that a crash at any moment leaves a valid one."""
