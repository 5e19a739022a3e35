"""Measures tevent beside its peers and the physical limits. docs/performance.md has the method."""
