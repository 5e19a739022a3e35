"""Runs as Spark data frames. The driver lists files and reads meta/; executors read all rows."""

from tevent._extras import require

require("pyspark", extra="spark")

from tevent.spark._frames import diagnose, events, map_tensors, tensors

__all__ = ["diagnose", "events", "map_tensors", "tensors"]
