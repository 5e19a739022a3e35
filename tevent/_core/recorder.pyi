from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevent._core.oddities import Oddities
from tevent._core.sparse import Sparse
from tevent._core.staging import Staging
from tevent._core.view import View

class Request:
    name: str
    kind: str
    layer: str | None
    layer_type: str | None
    unless: str | None
    reductions: tuple[str, ...]
    keep: bool
    digest: bool
    histogram: bool
    replaces: bool
    loss: bool
    due: bool
    needs_values: bool
    needs_one_pass: bool
    dense_shape: tuple[int, ...] | None
    shard: tuple[tuple[int, ...], tuple[int, ...]] | None
    def __init__(
        self,
        name: str,
        kind: str,
        *,
        keep: bool = False,
        reductions: tuple[str, ...] = (),
        digest: bool = False,
        histogram: bool = False,
        replaces: bool = False,
        shard: tuple[Sequence[int], Sequence[int]] | None = None,
        loss: bool = False,
        due: bool = True,
        layer: str | None = None,
        layer_type: str | None = None,
        unless: str | None = None,
        dense_shape: tuple[int, ...] | None = None,
    ) -> None: ...
    def changed(self, **changes: Any) -> Request: ...

class Row:
    request: Request
    @property
    def nonfinite_counts(self) -> tuple[int, int, int]: ...

def row_of_parts(
    request: Request,
    dtype: str,
    shape: tuple[int, ...],
    parts: NDArray[np.float64],
    microseconds: int,
) -> Row: ...

class Batch:
    length: int
    superseded: list[int]
    open_from: int | None
    open_since: float
    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]: ...

class Recorder:
    oddities: Oddities | None
    staging: Staging
    full_bytes: int
    on_nonfinite: Callable[[Request, View | Sparse | None, int, int, int], object] | None
    def __init__(
        self,
        worker: str,
        attempt: int,
        writer: str,
        staging: Staging | None,
        full_bytes: int,
        on_full: Callable[[], object],
    ) -> None: ...
    @property
    def waiting_bytes(self) -> int: ...
    def diverted(self, sink: Callable[[Row], object]) -> Recorder: ...
    def add(self, row: Row) -> None: ...
    def use_threads(self, gomp_parallel: int, threads: int) -> None: ...
    def settle(self) -> None: ...
    def move_to(self, step: int, mode: str, mode_step: int, train_step: int = -1) -> None: ...
    def hold(self, is_holding: bool) -> None: ...
    def release(
        self, keep: bool = True, keep_nonfinite: bool = False, gradients_only: bool = False
    ) -> None: ...
    @property
    def revisions(self) -> int: ...
    def record(self, request: Request, source: object, microseconds: int | None = None) -> None: ...
    def record_pieces(
        self,
        request: Request,
        dtype: str,
        shape: tuple[int, ...],
        read_piece: Callable[[int], NDArray[np.uint8]],
        microseconds: int,
    ) -> None: ...
    def record_each(
        self,
        requests: Sequence[Request],
        sources: Sequence[object],
        on_error: Callable[[str, Exception], object],
    ) -> None: ...
    def copy_each(self, sources: list[View], targets: list[View]) -> bool: ...
    def record_differences(
        self,
        offers: Iterable[tuple[Request, View | None, View | None]],
        on_error: Callable[[str, Exception], object],
    ) -> list[Request]: ...
    def record_scans(
        self, requests: list[Request], scans: list[object], microseconds: int
    ) -> None: ...
    def record_strings(
        self, request: Request, strings: list[str], shape: tuple[int, ...]
    ) -> None: ...
    def take(self) -> Batch: ...
    def start_mirror(self) -> None: ...
    def take_mirror(self) -> Batch: ...
