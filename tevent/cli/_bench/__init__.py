"""The measurement behind `tevent bench`."""
