"""Scenarios for shared tensors. Usage: sharing.py START_METHOD [hold]"""

import gc
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import dlferry
import numpy as np
from dlferry import _fd_server
from dlferry._wire_native import Segment


def negate(*tensors):
    for x in tensors:
        np.negative(np.from_dlpack(x), out=np.from_dlpack(x))
    return tensors


def matrix():
    return dlferry.from_dlpack(np.arange(1, 7).reshape(2, 3)).share()


def finish(process):
    process.join()
    assert process.exitcode == 0


def views_as_arguments(context):
    x = matrix()
    many = [x[:0] for _ in range(300)]  # More than the descriptors that a forkserver takes.
    views = (x[0, ::-2], x.permute((1, 0))[1], dlferry.zeros((0,), "int8").share(), *many)
    process = context.Process(target=negate, args=views)
    process.start()
    finish(process)
    assert x.tolist() == [[-1, -2, -3], [4, -5, 6]]


def echo(connection):
    x, frozen = connection.recv()
    assert frozen.readonly and frozen.data_ptr == x.data_ptr
    connection.send(x.tolist())
    connection.recv()
    connection.send(x.tolist())
    connection.send(own := matrix())
    connection.recv()
    assert own.tolist()[0] == [-1, -2, -3]


def writes_in_both_directions(context):
    here, there = context.Pipe()
    process = context.Process(target=echo, args=(there,))
    process.start()
    there.close()
    x = matrix()[0]
    frozen = np.from_dlpack(x)
    frozen.flags.writeable = False
    here.send((x, dlferry.from_dlpack(frozen)))
    assert here.recv() == [1, 2, 3]
    negate(x)
    here.send("written")
    assert here.recv() == [-1, -2, -3]
    [theirs] = negate(here.recv())
    here.send("written")
    finish(process)
    assert theirs.tolist()[1] == [-4, -5, -6]


def open_descriptors():
    gc.collect()
    return len(os.listdir("/dev/fd"))


def round_trips_through_a_pool(context):
    with ProcessPoolExecutor(1, context) as pool:

        def round_trip():
            x = matrix()
            [back] = pool.submit(negate, x[1]).result()
            assert back.data_ptr == x[1].data_ptr and x.tolist() == [[1, 2, 3], [-4, -5, -6]]

        def descriptors():
            return np.array([pool.submit(open_descriptors).result(), open_descriptors()])

        round_trip()
        before = descriptors()
        for _ in range(30):
            round_trip()
        # The threads that pass descriptors may still be closing the last few.
        assert (descriptors() < before + 8).all()


def expect_refusal(handle):
    lost = pickle.loads(handle)
    try:
        lost.tolist()
    except ConnectionError as error:
        assert "once, on the same machine, while its sender is alive" in str(error)
    else:
        raise AssertionError("a spent handle was received")


def send_and_exit(connection, x):
    _fd_server._FETCH_TIMEOUT_SECONDS = 0.1
    for tensor in (x, matrix()):
        connection.send_bytes(ForkingPickler.dumps(tensor))


def a_sender_that_has_exited(context):
    here, there = context.Pipe()
    x = matrix()
    # A forked child must not rely on what its parent set up for sending.
    pickle.loads(ForkingPickler.dumps(x))
    process = context.Process(target=send_and_exit, args=(there, x))
    process.start()
    finish(process)
    assert pickle.loads(here.recv_bytes()).data_ptr == x.data_ptr
    expect_refusal(here.recv_bytes())


def a_handle_is_received_once(context):
    here, there = context.Pipe()
    process = context.Process(target=receive_twice, args=(there,))
    process.start()
    here.send_bytes(ForkingPickler.dumps(matrix()))
    finish(process)


def receive_twice(connection):
    handle = connection.recv_bytes()
    assert pickle.loads(handle).tolist()[0] == [1, 2, 3]
    expect_refusal(handle)


def report_and_wait(connection):
    segment, _ = Segment.describe(connection.recv())
    print(os.fstat(segment.fileno()).st_nlink, flush=True)
    connection.recv()


def hold(context):
    """Prints how many names the memory has, once two processes hold it, and waits."""
    here, there = context.Pipe()
    process = context.Process(target=report_and_wait, args=(there,))
    process.start()
    here.send(x := matrix())
    process.join()
    del x


SCENARIOS = [
    views_as_arguments,
    writes_in_both_directions,
    round_trips_through_a_pool,
    a_sender_that_has_exited,
    a_handle_is_received_once,
]

if os.environ.get("WITHOUT_FD_SERVER"):
    import dlferry._shared

    dlferry._shared.HAS_FD_SERVER = False

if __name__ == "__main__":
    for scenario in [hold] if sys.argv[2:] == ["hold"] else SCENARIOS:
        scenario(multiprocessing.get_context(sys.argv[1]))
