from collections.abc import Callable
from mmap import mmap
from queue import SimpleQueue

class Segment:
    file: str
    memory: mmap
    blobs: list[str]
    dtypes: list[str]
    offsets: list[int]
    bounds: list[int]
    group_starts: list[int]

class Staging:
    segment_bytes: int
    sealed_count: int
    waited_seconds: float
    def __init__(
        self,
        max_bytes: int,
        key_prefix: str,
        file_name: Callable[[int], str],
        sealed: SimpleQueue[Segment | None],
        small_groups: bool = True,
    ) -> None: ...
    def seal(self) -> int: ...
    def await_turn(self) -> None: ...
    def recycle(self, segment: Segment) -> None: ...
    @property
    def capacity(self) -> int: ...
    def give_up(self, size: int) -> None: ...
    def chunks(self, file: str, row_group: int, first_row: int, rows: int) -> memoryview | None: ...
    def forget_blobs(self) -> None: ...
    def stop(self) -> None: ...
