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
from collections.abc import Iterable

from rankguard._signals import is_interruption

_VALIDATE = b"\0" + struct.pack("=I", 0x3C85F7CE)
_SET, _GET, _ADD, _CHECK, _WAIT, _DELETE = b"\x01", b"\x03", b"\x04", b"\x05", b"\x06", b"\x08"
_PUSH, _POP = b"\x0e", b"\x0f"
_INTEGER = struct.Struct("=q")
_ONE_KEY = _INTEGER.pack(1)
_PRESENT = b"\0"

_CONNECT_SECONDS, _CLOSE_SECONDS = 60.0, 0.2
_SEND_BYTES = 1 << 20
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


def _sized(data: bytes) -> bytes:
    return _INTEGER.pack(len(data)) + data


def _key(name: str) -> bytes:
    return _sized(f"/{name}".encode())


def _bell(inbox: str) -> bytes:
    # A wait on the queue itself would leave an entry in the server for ever. One on a key does not.
    return _key(f"{inbox}/bell")


class _Stream:
    def __init__(self, host: str, port: int) -> None:
        self.socket = socket.create_connection((host, port), _CONNECT_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unread = bytearray()
        self.send(_VALIDATE)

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
    """A `Connection` whose inboxes are the server's queues. Without them, it raises `OSError`."""

    name = "queues"

    def __init__(self, host: str, port: int, inbox: str) -> None:
        self._pop = _POP + _key(inbox)
        self._bell = _bell(inbox)
        wait = _WAIT + _ONE_KEY + self._bell
        self._pop_and_wait = _DELETE + self._bell + self._pop + wait
        self._pushes: dict[str, tuple[bytes, bytes]] = {}
        with contextlib.ExitStack() as opened:
            self._requests = _Stream(host, port)
            opened.enter_context(self._requests.socket)
            self._requests.send(self._pop)
            self._requests.read_integer()  # A server without queues hangs up instead.
            self._inbox = _Stream(host, port)  # Its replies come unbidden, so it stands apart.
            opened.enter_context(self._inbox.socket)
            self._inbox.send(wait)
            self._alarm, self._waker = map(opened.enter_context, socket.socketpair())
            self._opened = opened.pop_all()
        for blocking in (self._requests.socket, self._inbox.socket, self._alarm):
            blocking.settimeout(None)
        self._waker.setblocking(False)
        self._poller = select.poll()
        self._poller.register(self._alarm, select.POLLIN)
        self._poller.register(self._inbox.socket, select.POLLIN)

    def read(self, key: str) -> bytes | None:
        self._requests.send(_CHECK + _ONE_KEY + _key(key))
        if self._requests.read(1) != _PRESENT:
            return None
        self._requests.send(_GET + _key(key))
        return self._requests.read_value()

    def write(self, key: str, value: bytes) -> None:
        self._requests.send(_SET + _key(key) + _sized(value))

    def add(self, key: str, amount: int) -> int:
        self._requests.send(_ADD + _key(key) + _INTEGER.pack(amount))
        return self._requests.read_integer()

    def push(self, messages: Iterable[tuple[str, bytes]]) -> None:
        batch = bytearray()
        for inbox, message in messages:
            if inbox not in self._pushes:
                self._pushes[inbox] = _PUSH + _key(inbox), _SET + _bell(inbox) + _sized(b"!")
            push, ring = self._pushes[inbox]
            batch += push + _sized(message) + ring
            if len(batch) > _SEND_BYTES:
                self._requests.send(batch)
                batch.clear()
        if batch:
            self._requests.send(batch)

    def pop(self, seconds: float) -> list[bytes]:
        inbox = self._inbox
        if not inbox.unread:
            ready = dict(self._poller.poll(seconds * 1e3))
            if self._alarm.fileno() in ready:
                self._alarm.recv(4096)
            if inbox.socket.fileno() not in ready:
                return []
        inbox.read(1)  # The bell.
        inbox.send(self._pop_and_wait)
        inbox.read_integer()
        if not (waiting := inbox.read_integer()):
            return []
        messages = [inbox.read_value()]
        if waiting > 1:
            self._requests.send(self._pop * (waiting - 1))
            for _ in range(waiting - 1):
                self._requests.read_integer()
                messages.append(self._requests.read_value())
        return messages

    def wake(self) -> None:
        try:
            self._waker.send(b"!", _NO_SIGPIPE)
        except OSError as error:  # It is full, and so wakes anyway; or it is closed.
            if is_interruption(error):
                raise

    def interrupt(self) -> None:
        for stream in (self._requests, self._inbox):
            with contextlib.suppress(OSError):
                stream.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        # The server complains on stderr if it has to answer a wait whose client is leaving.
        with contextlib.suppress(OSError):
            self._inbox.socket.settimeout(_CLOSE_SECONDS)
            self._inbox.send(_SET + self._bell + _sized(b"!"))
            self._inbox.read(1)
        self._opened.close()
