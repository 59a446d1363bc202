"""Hands the file descriptors of shared memory to other processes, on Linux.

`multiprocessing` can do that too, but through a socket in a temporary folder, which a killed
process leaves behind. The socket here has an abstract name, which ends with its process. It takes
datagrams, because accepting a connection needs a free descriptor, and the memory that waits to be
fetched may hold them all.
"""

import errno
import os
import select
import signal
import socket
import struct
import threading
from contextlib import suppress
from multiprocessing import parent_process
from multiprocessing.util import Finalize, register_after_fork
from typing import Any

from dlferry._wire_native import Segment

_TOKEN_BYTES = 16
_FETCH_TIMEOUT_SECONDS = 10
_PROBE_MILLISECONDS = 1000
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class Ticket:
    """What another process needs to fetch a segment's descriptor, once."""

    def __init__(self, segment: Segment) -> None:
        self.token = os.urandom(_TOKEN_BYTES)
        self.address = server.offer(self.token, segment)

    def detach(self) -> int:
        """Returns a descriptor that the caller must close."""
        with _named_socket() as connection:
            connection.connect(self.address)
            connection.send(self.token)
            replies = select.poll()
            replies.register(connection, select.POLLIN)
            while not replies.poll(_PROBE_MILLISECONDS):
                connection.send(b"")  # This fails if the sender has died meanwhile.
            _, fds, flags, _ = socket.recv_fds(connection, 1, 1)
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, "too many open files to receive a shared tensor")
        if not fds:
            raise ConnectionError("the sender does not know the ticket")
        return fds[0]


def _named_socket() -> socket.socket:
    named = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    named.settimeout(None)  # whatever `setdefaulttimeout` says
    named.bind(b"\0dlferry-" + os.urandom(12).hex().encode())
    return named


class _Server:
    """Answers tickets on a thread of its own, which starts with the first ticket."""

    def __init__(self) -> None:
        self._offered: dict[bytes, Segment] = {}
        self._fetched = threading.Condition()
        self._socket: socket.socket | None = None

    def offer(self, token: bytes, segment: Segment) -> Any:
        """Returns the address at which `token` fetches the segment's descriptor."""
        with self._fetched:
            self._socket = self._socket or self._start()
            self._offered[token] = segment
        return self._socket.getsockname()

    def wait_for_a_fetch(self) -> bool:
        """Waits until a ticket is fetched. Returns False if there is none, or if nobody comes."""
        with self._fetched:
            return bool(self._offered) and self._fetched.wait(_FETCH_TIMEOUT_SECONDS)

    def _start(self) -> socket.socket:
        own = _named_socket()
        own.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
        name = "dlferry-fd-server"
        threading.Thread(target=self._serve, args=(own,), name=name, daemon=True).start()
        return own

    def linger_at_exit(self) -> None:
        # A child of `multiprocessing` may skip `atexit`. Its queues send their last items in a
        # finalizer of priority -5, which has to run first.
        Finalize(None, self._linger, exitpriority=-10)

    def _linger(self) -> None:
        """Keeps a child alive for its last results, which a pool may not have received yet."""
        while parent_process() and self.wait_for_a_fetch():
            pass

    def _serve(self, own: socket.socket) -> None:
        # Signals have to interrupt the main thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            try:
                token, control, _, peer = own.recvmsg(
                    _TOKEN_BYTES, socket.CMSG_LEN(_CREDENTIALS.size)
                )
            except OSError as error:
                if error.errno in (errno.EBADF, errno.ENOTSOCK):
                    return
                continue
            # An abstract name has no permissions, so the user is checked here.
            users = {_CREDENTIALS.unpack(data)[1] for _, _, data in control}
            if token and peer:
                with self._fetched, suppress(OSError):
                    # Waiters wake once the lock is free, when the segment has been let go.
                    self._fetched.notify_all()
                    self._answer(own, token if users & {0, os.geteuid()} else b"", peer)

    def _answer(self, own: socket.socket, token: bytes, peer: bytes) -> None:
        segment = self._offered.pop(token, None)
        fds = [struct.pack("i", segment.fileno())] if segment else []
        control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fd) for fd in fds]
        own.sendmsg([b"\0"], control, socket.MSG_DONTWAIT, peer)

    def restart(self) -> None:
        """In a forked child, lets go of what only the parent's thread could hand over."""
        if self._socket:
            self._socket.close()
        _Server.__init__(self)


server = _Server()
os.register_at_fork(after_in_child=server.restart)
server.linger_at_exit()
# A forked child of `multiprocessing` starts by forgetting its parent's finalizers.
register_after_fork(server, _Server.linger_at_exit)
