"""The arguments and members that only smdebug's trials have."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tevent._logging import get_logger
from tevent.config._collection import CollectionManager
from tevent.config._modes import ModeKeys
from tevent.exceptions import SMDebugValueError
from tevent.trials._run import Run

_F = TypeVar("_F", bound=Callable[..., None])
_S3_ARGUMENTS = (
    "name",
    "bucket_name",
    "prefix_name",
    "range_steps",
    "check",
    "index_mode",
    "cache",
)


def also_by_bucket(init: _F) -> _F:
    """Lets a constructor take the positional arguments of smdebug's `S3Trial` too. They are told
    from its own by the third, which is a string."""

    @functools.wraps(init)
    def either(self: object, *args: Any, **options: Any) -> None:
        if 2 < len(args) <= len(_S3_ARGUMENTS) and isinstance(args[2], str):
            return init(self, **dict(zip(_S3_ARGUMENTS, args, strict=False)), **options)
        return init(self, *args, **options)

    return cast(_F, either)


def s3_url(bucket_name: object, prefix_name: object) -> str:
    if not (isinstance(bucket_name, str) and isinstance(prefix_name, str)):
        raise SMDebugValueError("a trial takes either dirname, or bucket_name and prefix_name")
    return f"s3://{bucket_name.strip().removeprefix('s3://')}/{prefix_name.strip().lstrip('/')}"


class SmdebugMembers:
    """A base of `Trial`."""

    _run: Run
    _options: dict[str, Any]
    path: str

    @property
    def last_complete_step(self) -> int:
        """The last of `steps()`, or -1."""
        return int(self._run.refresh().complete_steps(ModeKeys.GLOBAL).max(initial=-1))

    @property
    def range_steps(self) -> tuple[int | None, int | None] | None:
        """The range that the trial was opened with."""
        return self._options.get("range_steps")

    @property
    def trial_dir(self) -> str:
        """smdebug's other name for `path`."""
        return self.path

    @property
    def bucket_name(self) -> str:
        """The bucket of a run on S3. Other trials do not have this attribute."""
        return self._in_s3()[0]

    @property
    def prefix_name(self) -> str:
        """The folder of a run on S3 within its bucket, with a slash at the end."""
        return self._in_s3()[2]

    def _in_s3(self) -> tuple[str, str, str]:
        if not self.path.startswith("s3://"):
            raise AttributeError(f"{self._run.url} is not on S3, so it has no bucket and no prefix")
        return f"{self.path.removeprefix('s3://').rstrip('/')}/".partition("/")

    @property
    def worker_set(self) -> set[str]:
        """`workers()`, as a set."""
        return set(self._run.refresh().workers())

    @property
    def collection_manager(self) -> CollectionManager:
        """`collections()`, in a manager. Like them it is a copy."""
        return CollectionManager(cast(Any, self).collections(), create_default=False)

    @functools.cached_property
    def logger(self) -> logging.Logger:
        """tevent's logger, which prints to standard output."""
        return get_logger()

    def refresh_data(self) -> None:
        """Picks up new data now, even if `dynamic_refresh` is off."""
        self._run.refresh(force=True)

    def refresh_tensor(self, tname: str, steps: object = None) -> None:
        """As `refresh_data`.

        Args:
            tname: Without effect, as in smdebug: all tensors are refreshed.
            steps: Without effect.
        """
        self.refresh_data()

    def maybe_refresh(self, name: str | None = None) -> None:
        """Picks up new data if `dynamic_refresh` is on, as every query does.

        Args:
            name: Without effect, as in smdebug: all tensors are refreshed.
        """
        self._run.refresh()
