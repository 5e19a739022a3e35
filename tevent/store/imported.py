"""Writes a run that another recorder made."""

UNKNOWN_DTYPE = "unknown"
