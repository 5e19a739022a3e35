"""Headless Chromium, for measuring and testing the report."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--window-size=1360,1600"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
)


def is_installed() -> bool:
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


@contextlib.contextmanager
def chromium() -> Iterator[Any]:
    """Both programs are given by path, so that Selenium downloads nothing."""
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        for flag in (*_FLAGS, *as_root, f"--user-data-dir={profile}"):
            options.add_argument(flag)
        with webdriver.Chrome(
            options, webdriver.ChromeService(shutil.which("chromedriver"))
        ) as driver:
            yield driver


def open_page(driver: Any, path: Path) -> float:
    """The seconds until the page had drawn its charts."""
    driver.get(path.resolve().as_uri())
    drawn_at = driver.execute_script("return document.body.dataset.drawnAt")
    if drawn_at is None:
        raise RuntimeError(f"{path} did not draw: {driver.get_log('browser')}")
    return float(drawn_at) / 1000
