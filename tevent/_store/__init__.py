"""The format: the only code that touches a run's files, writing and reading."""
