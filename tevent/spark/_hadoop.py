"""Reads event files with Spark's own reader, for the runs that Hadoop can reach."""

from __future__ import annotations

import re
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from tevent._store.files.filesystems import is_s3
from tevent._store.files.folder import RunFolder
from tevent._store.files.redaction import has_user_info
from tevent._store.read.inventory import Inventory
from tevent.spark._stores import s3_endpoint

_GLOB_CHARACTER = re.compile(r"[][{}*?\\]")
_READ_OPTIONS = {
    "parquet.page.verify-checksum.enabled": "true",
    # Either would make a silent gap, so the session's settings are overridden.
    "ignoreCorruptFiles": "false",
    "ignoreMissingFiles": "false",
}


class Hadoop:
    """Finds out which runs a session's Hadoop can read. Threads may share it."""

    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark
        self._conf: Any = None
        self._failed: set[str] = set()
        """The buckets and hosts that are not tried again, since a failure can take long."""

    def url_of(self, folder: RunFolder, inventory: Inventory) -> str | None:
        """The run's URL for Hadoop, if that has just read one of its files."""
        if folder.is_local:
            return f"file://{folder.root}"  # Hadoop's default filesystem need not be local
        url = folder.address[0].rstrip("/")
        # A plan shows its paths, so one that may hold a credential never goes into it.
        if "::" in url or "?" in url or has_user_info(url) or not inventory.files:
            return None
        path, size = next((file.path, size) for file, size in inventory.files.items())
        for each in dict.fromkeys([url, re.sub("^s3:", "s3a:", url)]):
            if (place := "/".join(each.split("/")[:3])) not in self._failed:
                try:
                    if self._has_same_server(folder, each) and self._reads(f"{each}/{path}", size):
                        return each
                except Exception:  # no connector, no permission, or no JVM as under Spark Connect
                    pass
                self._failed.add(place)
        return None

    def _configuration(self) -> Any:
        if self._conf is None:
            self._conf = self._spark._jsparkSession.sessionState().newHadoopConf()
        return self._conf

    def _has_same_server(self, folder: RunFolder, url: str) -> bool:
        """Hadoop must not be sent to AWS for a bucket that lies elsewhere, nor the reverse."""
        if not is_s3(url):
            return True
        get = self._configuration().get
        theirs = get(f"fs.s3a.bucket.{url.split('/')[2]}.endpoint") or get("fs.s3a.endpoint")
        return _server(theirs) == _server(s3_endpoint(folder.fs.storage_options))

    def _reads(self, url: str, size: int) -> bool:
        path = self._spark._jvm.org.apache.hadoop.fs.Path(url)
        fs = path.getFileSystem(self._configuration())
        if fs.getFileStatus(path).getLen() != size:
            return False
        stream = fs.open(path)
        try:
            stream.seek(size - 1)  # as Parquet needs, and some connectors cannot
            return bool(stream.read() >= 0)
        finally:
            stream.close()


def _server(endpoint: str | None) -> str | None:
    host = (endpoint or "").rpartition("://")[2].rstrip("/")
    return None if not host or host.endswith(".amazonaws.com") else host


def scans(spark: SparkSession, urls: list[str], schema: StructType) -> list[DataFrame]:
    """Frames that together read these files.

    Hadoop takes a path for a glob, so special characters are escaped. A glob cannot match a folder
    with a colon in its name, so such files are read without globbing.
    """
    patterns: dict[str, list[str]] = {}  # by bucket or host, since a scan has one filesystem
    unmatchable = []
    for url in urls:
        pattern = _GLOB_CHARACTER.sub(r"\\\g<0>", url)
        if pattern != url and ":" in url.split("/", 3)[-1]:
            unmatchable.append(url)
        else:
            patterns.setdefault("/".join(url.split("/")[:3]), []).append(pattern)
    reader = spark.read.schema(schema).options(**_READ_OPTIONS)
    frames = [reader.parquet(*some) for some in patterns.values()]
    # One scan for each file: without globbing, Spark reads n such paths n times each.
    return frames + [reader.option("__globPaths__", "false").parquet(url) for url in unmatchable]
