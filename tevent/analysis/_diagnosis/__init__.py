"""Says what went wrong in a run. docs/architecture.md describes its parts."""
