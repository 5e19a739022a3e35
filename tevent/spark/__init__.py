"""Runs as Spark data frames. The driver reads at most listings and meta/; executors read rows."""

from tevent._extras import require

require("pyspark", extra="spark")

from tevent.spark._frames import diagnose, events, map_tensors, tensors

__all__ = ["diagnose", "events", "map_tensors", "tensors"]
