"""Bounds a run by size or age. docs/retention.md says what stays."""
