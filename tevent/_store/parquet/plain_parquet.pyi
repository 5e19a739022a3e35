from tevent._core.staging import Segment

CHUNK_RANGES_KEY: bytes

def lay_out(segment: Segment) -> list[bytes | memoryview]: ...
