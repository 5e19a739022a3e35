"""The saving workload, to an S3 server on this machine."""

from __future__ import annotations

import dataclasses
import os
from unittest import mock

from benchmarks.harness import Settings, scratch
from benchmarks.results import Report
from benchmarks.workloads.saving import run_remote
from tests.s3.server import BUCKET, environment_for, s3_server


def run(settings: Settings) -> Report:
    with s3_server() as server, scratch() as spool:
        environment = {**environment_for(server.port), "TEVENT_SPOOL_DIR": spool}
        with mock.patch.dict(os.environ, environment):
            try:
                return run_remote(dataclasses.replace(settings, out=f"s3://{BUCKET}"))
            finally:
                server.fs.clear_instance_cache()  # they remember this server's address
