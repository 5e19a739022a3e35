"""Checks a run's files, and tidies those that a dead writer left."""
