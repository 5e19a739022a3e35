"""Starts a process for each worker, calls them all at once, and kills them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing import connection
from typing import IO, Any

from tevent.cli._bench import rank
from tevent.cli._bench.waiting import Waiter
from tevent.config._sagemaker import CHECKPOINT_CONFIG_FILE_PATH_ENV_VAR
from tevent.exceptions import DamagedRunError

# With this process's search path, a folder `tevent` in the current one cannot shadow the package.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {rank.__name__} import serve; serve()"
_ENVIRONMENT = {
    # A file that the store refuses is an error at once, and is never counted or left in a spool.
    "TEVENT_SPOOL_BYTES": "0",
    "TEVENT_SPOOL_DIR": os.devnull,
    "TEVENT_CLOSE_SECONDS": "0",
    CHECKPOINT_CONFIG_FILE_PATH_ENV_VAR: os.devnull,  # a hook writes beside SageMaker's checkpoints
}
_EXIT_SECONDS = 2.0  # a process that is stuck in the kernel dies only when it leaves it


class Workers(contextlib.ExitStack):
    """The processes are killed when the `with` block ends. They hold nothing worth saving."""

    def __init__(self, waiter: Waiter) -> None:
        super().__init__()
        self._waiter = waiter
        self._processes: dict[Any, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}
        """Each one and its stderr, by the connection to it."""

    def start(self, count: int) -> None:
        for index in range(count):
            ours, theirs = connection.Pipe()
            self.enter_context(ours)
            errors = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=errors,
                    stderr=errors,
                    pass_fds=[theirs.fileno()],
                    env={
                        **os.environ,
                        **_ENVIRONMENT,
                        "RANK": f"{index}",
                        "WORLD_SIZE": f"{count}",
                    },
                )
            self._processes[ours] = process, errors

    def __exit__(self, *error: Any) -> None:
        processes = [process for process, _ in self._processes.values()]
        for process in processes:
            process.kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=max(deadline - time.monotonic(), 0.01))
        super().__exit__(*error)

    def call(self, method: Callable[..., Any], *arguments: object) -> list[Any]:
        """Calls a method of `Rank` in every process, and returns the results in any order."""
        results: dict[Any, Any] = {}
        for channel in self._processes:
            with contextlib.suppress(OSError):  # the reply's absence will tell
                channel.send((method.__name__, arguments))

        def is_done(seconds: float) -> bool:
            for channel in connection.wait(self._processes.keys() - results.keys(), seconds):
                results[channel] = self._reply(channel)
            return len(results) == len(self._processes)

        self._waiter.until(is_done)
        return list(results.values())

    def timed(self, method: Callable[..., Any]) -> float:
        """The seconds until the last process is done."""
        began = time.perf_counter()
        self.call(method)
        return time.perf_counter() - began

    def _reply(self, channel: Any) -> Any:
        try:
            result, error, is_damage = channel.recv()
        except (EOFError, OSError):
            raise self._death(*self._processes[channel]) from None
        if error is not None:
            raise (DamagedRunError if is_damage else OSError)(error)
        return result

    def _death(self, process: subprocess.Popen[bytes], errors: IO[bytes]) -> OSError:
        code = process.wait()
        errors.seek(0)
        last_words = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = signal.strsignal(-code) if code < 0 else last_words
        return OSError(f"a worker's process ended: {cause}")
