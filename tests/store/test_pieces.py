import errno
import socket
import struct
import threading

import pytest

from tevent._store.files.pieces import write_pieces


@pytest.mark.slow
def test_short_writes_lose_no_byte(rng):
    pieces = [rng.bytes(size) for size in rng.integers(0, 50, 3000)] + [rng.bytes(2_000_000), b""]
    received = []
    sender, receiver = socket.socketpair()
    # A send that times out having written something returns a short count.
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 3, 0))
    reader = threading.Timer(
        3.3, lambda: received.extend(iter(lambda: receiver.recv(1 << 20), b""))
    )
    reader.start()
    with sender:
        write_pieces(sender.fileno(), pieces[::-1])
    reader.join()
    receiver.close()
    assert b"".join(received) == b"".join(pieces[::-1])


def test_an_error_is_raised_by_its_number(tmp_path):
    (tmp_path / "file").touch()
    with open(tmp_path / "file", "rb") as file, pytest.raises(OSError) as raised:
        write_pieces(file.fileno(), [b"x"])
    assert raised.value.errno == errno.EBADF


def test_a_file_whose_blocks_are_reserved_holds_its_pieces_and_no_more(tmp_path, rng):
    pieces = [b"head", memoryview(rng.bytes(1_100_000)), b"tail"]
    with open(tmp_path / "file", "wb") as file:
        write_pieces(file.fileno(), pieces, is_whole=True)
    assert (tmp_path / "file").read_bytes() == b"".join(pieces)
