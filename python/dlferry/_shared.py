"""Sends shared tensors through `multiprocessing` as handles."""

import os
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any
from weakref import WeakValueDictionary

from dlferry import Tensor
from dlferry._fd_server import Ticket
from dlferry._pickle import LostTensor, state_of
from dlferry._wire_native import Segment

HAS_FD_SERVER = sys.platform == "linux"
_RESERVED_DESCRIPTORS = 32

Reduction = tuple[Callable[..., object], tuple[object, ...]]

# One object for each segment, so that pickle's memo passes the segment's descriptor once for all
# the views in a message. A new process cannot be given the same descriptor twice.
_departing: WeakValueDictionary[int, Segment] = WeakValueDictionary()


class SharedState:
    """Becomes a handle in the pickler of `multiprocessing`, and the values in any other pickler.

    Tensor itself cannot be registered there, since each extension has its own copy of the class.
    """

    def __init__(self, tensor: Tensor, protocol: int) -> None:
        self.tensor = tensor
        self.protocol = protocol

    def __reduce__(self) -> Reduction:
        return tuple, (state_of(self.tensor, self.protocol),)


def _reduce_to_handle(state: SharedState) -> Reduction:
    segment, view = Segment.describe(state.tensor)
    return _rebuild, (_departing.setdefault(segment.id, segment), view)


def _rebuild(segment: Segment | LostTensor, view: bytes) -> Tensor | LostTensor:
    return segment if isinstance(segment, LostTensor) else segment.rebuild(view)


def _reduce_segment(segment: Segment) -> Reduction:
    # If the segment has no descriptor, this raises in the sender, which is the one to be told.
    fd = segment.fileno()
    # A process that is being started inherits the descriptor. A running process has to fetch it.
    is_fetched = HAS_FD_SERVER and get_spawning_popen() is None
    return _attach, (segment.id, Ticket(segment) if is_fetched else DupFd(fd))


def _attach(segment_id: int, duplicate: Any) -> Segment | LostTensor:
    known = Segment.find(segment_id)
    try:
        # The descriptor is fetched even for a known segment, since that makes the sender let go.
        fd = duplicate.detach()
        try:
            segment = known or Segment.attach(segment_id, fd)
        finally:
            os.close(fd)
    except (FileNotFoundError, ConnectionError, EOFError):
        return known or LostTensor(
            ConnectionError(
                "cannot fetch a shared tensor from the process that sent it; a handle can be "
                "received once, on the same machine, while its sender is alive"
            )
        )
    except OSError as error:
        return known or LostTensor(error)
    if not known and _descriptors_are_scarce():
        segment.close_file()
    return segment


def _descriptors_are_scarce() -> bool:
    """Whether the last few descriptors are in use. A pool needs them to receive and to fork."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    first = limit - min(_RESERVED_DESCRIPTORS, limit // 2)
    # The system hands out the lowest free number, so the reserve fills from its start. Fetching
    # has just freed two descriptors, so more than two are tried.
    for fd in range(first, first + 4):
        with suppress(OSError, OverflowError):
            os.get_inheritable(fd)
            return limit > 0
    return False


ForkingPickler.register(SharedState, _reduce_to_handle)
ForkingPickler.register(Segment, _reduce_segment)
