"""Writes and reads the Parquet files of a run, one at a time."""
