"""The only code that touches a run's files. docs/format.md defines them.

The layers, each of which imports only those after it: `maintenance`, `write`, `read`, `parquet`,
`files` and `format`.
"""
