from collections.abc import Callable, Sequence
from typing import Any

from tevent._core.recorder import Recorder, Request
from tevent._core.view import Lender, View
from tevent._devices.collector import Collector
from tevent._devices.device import Parts
from tevent._devices.driver import Gpu

SHEET_BYTES: int
BLOCK_BYTES: int
DRIVER_FUNCTIONS: tuple[str, ...]

def dense_view(address: int, dtype: str, shape: tuple[int, ...]) -> View: ...
def serves(request: Request, dtype: str, shape: tuple[int, ...]) -> bool: ...
def place_of_copy(view: View) -> tuple[Any, str, tuple[int, ...], list[int], int]: ...

class Launch:
    @property
    def seconds(self) -> float: ...
    def wait(self) -> None: ...
    def parts(self) -> list[Parts]: ...
    def summaries(self) -> list[dict[str, Any]]: ...

class Kernel:
    block_bytes: int
    most_blocks: int
    def __init__(self, gpu: Gpu, function: int, tables: dict[str, int]) -> None: ...
    @property
    def gpu(self) -> Gpu: ...
    def is_capturing(self, stream: int) -> bool: ...
    def launch(
        self,
        requests: list[Request] | None,
        views: list[View],
        stream: int,
        others: list[View] | None = None,
        scale: int = 0,
    ) -> list[Launch]: ...

class Launches:
    is_open: bool
    @property
    def rows(self) -> int: ...
    @property
    def queued(self) -> float: ...
    @property
    def seconds(self) -> float: ...
    def wait(self) -> None: ...
    def record(self, recorder: Recorder) -> None: ...

class Launcher:
    def __init__(
        self,
        collector: Collector,
        lender: Lender | None,
        most_waiting: int,
        add_seconds: Callable[[float], object],
    ) -> None: ...
    @property
    def kernels(self) -> dict[int, Kernel]: ...
    def launch(
        self,
        kernel: Kernel,
        requests: list[Request] | None,
        views: list[View],
        stream: int,
        others: list[View] | None = None,
        scale: int = 0,
        owners: object = None,
        microseconds: int | None = None,
    ) -> None: ...
    def record(self, request: Request, tensor: object) -> bool: ...
    def record_each(
        self,
        requests: list[Request],
        tensors: Sequence[Any],
        minus: list[Any] | None = None,
        scale: object = None,
    ) -> bool: ...
    def copy_each(
        self, requests: list[Request], tensors: Sequence[Any], allocate: Callable[[int], object]
    ) -> list[View] | None: ...
