"""A connection to a TCPStore's server, in the server's own protocol.

Torch's client cannot serve a thread that waits beside the program: nothing interrupts it, so it
hangs on a frozen server, and it prints a C++ stack trace when the server goes. The eight requests
that we need are in `TCPStoreBackend.hpp`. Their codes have only ever been added to.
"""

from __future__ import annotations

import contextlib
import select
import socket
import struct
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from rankguard._base.signals import is_interruption

T = TypeVar("T")

PREFIX = "rankguard"  # Of all our keys.
QUEUES, KEYS = "queues", "keys"  # The kinds of inbox.

_VALIDATE = b"\0" + struct.pack("=I", 0x3C85F7CE)
_SET, _GET, _ADD, _CHECK, _WAIT, _DELETE = b"\x01", b"\x03", b"\x04", b"\x05", b"\x06", b"\x08"
_PUSH, _POP = b"\x0e", b"\x0f"
_INTEGER = struct.Struct("=q")
_ONE_KEY = _INTEGER.pack(1)
_PRESENT = b"\0"

_CONNECT_SECONDS, _RECONNECT_SECONDS, _CLOSE_SECONDS = 30.0, 2.0, 0.2
_PAUSES_BETWEEN_ATTEMPTS = 0.02, 0.05, 0.1, 0.2, 0.5, 1.0
_SEND_BYTES = 1 << 20
_KEYS_AT_ONCE = 256  # So that the job's own requests never queue behind many.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


def bell_of(inbox: str) -> str:
    """The key that is set after each push to an inbox.

    A wait on the queue itself would leave an entry in the server for ever. One on a key does not.
    """
    return f"{inbox}/bell"


def has_queues(host: str, port: int) -> bool:
    """A server without libuv has none, and hangs up when it is asked. Raises if none answers."""
    for _ in range(2):  # Once could be the network's doing.
        stream = _connect(host, port)
        with stream.socket, contextlib.suppress(ConnectionError):
            stream.send(_POP + _key("probe"))
            stream.read_integer()
            return True
    return False


def _connect(
    host: str,
    port: int,
    seconds: float = _CONNECT_SECONDS,
    key: str = "probe",
    passing: type[OSError] = ConnectionError,
) -> _Stream:
    """Try again as torch does: a server whose backlog is full refuses or resets a connection."""
    for pause in _PAUSES_BETWEEN_ATTEMPTS:
        with contextlib.suppress(passing):
            return _Stream(host, port, seconds, key)
        time.sleep(pause)
    return _Stream(host, port, seconds, key)


def _sized(data: bytes) -> bytes:
    return _INTEGER.pack(len(data)) + data


def _key(name: str) -> bytes:
    return _sized(f"/{PREFIX}/{name}".encode())


class _Stream:
    def __init__(self, host: str, port: int, seconds: float, key: str) -> None:
        """Returns once the server has answered whether it has `key`."""
        self.socket = socket.create_connection((host, port), seconds)
        self.unread = bytearray()
        self.is_waiting = False  # Until the server sends the one byte that ends our wait.
        try:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.send(_VALIDATE + _CHECK + _ONE_KEY + _key(key))
            self.has_key = self.read(1) == _PRESENT
        except BaseException:
            self.socket.close()
            raise

    def send(self, data: bytes | bytearray) -> None:
        self.socket.sendall(data, _NO_SIGPIPE)

    def read(self, count: int) -> bytes:
        while len(self.unread) < count:
            if not (data := self.socket.recv(1 << 16)):
                raise ConnectionResetError("the store's server closed the connection")
            self.unread += data
        taken = bytes(self.unread[:count])
        del self.unread[:count]
        return taken

    def read_integer(self) -> int:
        return int(_INTEGER.unpack(self.read(_INTEGER.size))[0])

    def read_value(self) -> bytes:
        return self.read(self.read_integer())


class StoreSocket:
    """A `Connection` whose inboxes are the server's queues. It takes one of the server's sockets.

    Between requests it waits there for its inbox's bell. It ends that wait by ringing the bell
    itself, since to cancel a wait makes the server search through all the others.
    """

    def __init__(self, host: str, port: int, inbox: str, own_key: str) -> None:
        """`own_key` is in the store, and tells it from a later one at the same address."""
        self._address, self._own_key = (host, port), own_key
        self._pop, self._bell = _POP + _key(inbox), _key(bell_of(inbox))
        self._ring = _SET + self._bell + _sized(b"!")
        self._pushes: dict[str, tuple[bytes, bytes]] = {}
        self._is_interrupted = False
        self._alarm, self._waker = socket.socketpair()
        try:
            self._alarm.settimeout(None)
            self._waker.setblocking(False)
            self._use(_connect(host, port))
        except BaseException:
            self._alarm.close()
            self._waker.close()
            raise

    def read(self, key: str) -> bytes | None:
        def read() -> bytes | None:
            if self._ask(_CHECK + _ONE_KEY + _key(key)).read(1) != _PRESENT:
                return None
            return self._ask(_GET + _key(key)).read_value()

        return self._reconnecting(read)

    def write(self, key: str, value: bytes) -> None:
        self._send(_SET + _key(key) + _sized(value))

    def add(self, key: str, amount: int) -> int:
        request = _ADD + _key(key) + _INTEGER.pack(amount)
        stream = self._stream
        total = self._reconnecting(lambda: self._ask(request).read_integer())
        # A request that was cut off may have counted too. Then better two ranks speak than none.
        return total if stream is self._stream else max(total - amount, amount)

    def push(self, messages: Iterable[tuple[str, bytes]]) -> None:
        batch = bytearray()
        for inbox, message in messages:
            if inbox not in self._pushes:
                ring = _SET + _key(bell_of(inbox)) + _sized(b"!")
                self._pushes[inbox] = _PUSH + _key(inbox), ring
            push, ring = self._pushes[inbox]
            batch += push + _sized(message) + ring
            if len(batch) > _SEND_BYTES:
                self._send(batch)
                batch.clear()
        if batch:
            self._send(batch)

    def pop(self, seconds: float) -> list[bytes]:
        return self._reconnecting(partial(self._pop_all, seconds))

    def wake(self) -> None:
        try:
            self._waker.send(b"!", _NO_SIGPIPE)
        except OSError as error:  # It is full, and so wakes anyway; or it is closed.
            if is_interruption(error):
                raise

    def interrupt(self) -> None:
        self._is_interrupted = True
        with contextlib.suppress(OSError):
            self._stream.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        # The server complains on stderr if it has to answer a wait whose client is leaving.
        with self._stream.socket, self._alarm, self._waker, contextlib.suppress(OSError):
            self._stream.socket.settimeout(_CLOSE_SECONDS)
            self._ask(b"")

    def _use(self, stream: _Stream) -> None:
        self._stream = stream
        stream.socket.settimeout(None)
        self._poller = select.poll()
        self._poller.register(self._alarm, select.POLLIN)
        self._poller.register(stream.socket, select.POLLIN)

    def _reconnecting(self, request: Callable[[], T]) -> T:
        """Make a request, on a new connection if this one was cut while the server lives on."""
        try:
            return request()
        except ConnectionError:
            if self._is_interrupted:
                raise
        self._stream.socket.close()
        # By now a refusal means that the server has gone.
        self._use(_connect(*self._address, _RECONNECT_SECONDS, self._own_key, ConnectionResetError))
        if not self._stream.has_key:
            raise ConnectionResetError("another store has taken the server's address")
        self._stream.send(self._ring)  # The bell may have rung for the old connection.
        return request()

    def _send(self, requests: bytes | bytearray) -> None:
        """For those that have no reply, and so may go out during our wait."""
        self._reconnecting(lambda: self._stream.send(requests))

    def _ask(self, request: bytes) -> _Stream:
        """Send a request. Its reply is the next thing to read from the stream."""
        stream = self._stream
        if stream.is_waiting:
            stream.send(self._ring + request)
            stream.read(1)
            stream.is_waiting = False
        else:
            stream.send(request)
        return stream

    def _pop_all(self, seconds: float) -> list[bytes]:
        stream = self._stream
        if not stream.is_waiting:
            stream.send(_WAIT + _ONE_KEY + self._bell)
            stream.is_waiting = True
        ready = dict(self._poller.poll(seconds * 1e3))
        if self._alarm.fileno() in ready:
            self._alarm.recv(4096)
        if stream.socket.fileno() not in ready:
            return []
        stream.read(1)
        stream.is_waiting = False
        # The bell is deleted first, so that any later push rings it again.
        self._ask(_DELETE + self._bell + self._pop).read_integer()
        if not (waiting := stream.read_integer()):
            return []
        messages = [stream.read_value()]
        if waiting > 1:
            stream.send(self._pop * (waiting - 1))
            for _ in range(waiting - 1):
                stream.read_integer()
                messages.append(stream.read_value())
        return messages


class StoreVisit:
    """A connection from outside the job. It never waits in the server, and no request is slow."""

    def __init__(self, host: str, port: int, seconds: float) -> None:
        self._stream = _Stream(host, port, seconds, "probe")

    def read_all(self, keys: Sequence[str]) -> list[bytes | None]:
        stream, values = self._stream, list[bytes | None]()
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            names = [_key(key) for key in keys[start : start + _KEYS_AT_ONCE]]
            stream.send(b"".join(_CHECK + _ONE_KEY + name for name in names))
            present = {name: stream.read(1) == _PRESENT for name in names}
            stream.send(b"".join(_GET + name for name in names if present[name]))
            values += [stream.read_value() if present[name] else None for name in names]
        return values

    def write(self, key: str, value: bytes) -> None:
        self._stream.send(_SET + _key(key) + _sized(value))

    def add(self, key: str, amount: int) -> int:
        self._stream.send(_ADD + _key(key) + _INTEGER.pack(amount))
        return self._stream.read_integer()

    def enqueue(self, inbox: str, message: bytes) -> None:
        """For a server that has queues."""
        self._stream.send(_PUSH + _key(inbox) + _sized(message))
        self.write(bell_of(inbox), b"!")

    def close(self) -> None:
        with self._stream.socket, contextlib.suppress(OSError):
            self.read_all(["probe"])  # Its reply shows that the writes are done.
