"""Pools that pass many shared tensors. Usage: pools.py START_METHOD"""

import multiprocessing
import os
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import dlferry
import numpy as np

LIMIT = 96


def shared(number):
    return dlferry.from_dlpack(np.array([number])).share()


def values(tensors):
    return [x.tolist()[0] for x in tensors]


def expect(error, words, call, *arguments):
    try:
        call(*arguments)
    except error as caught:
        assert words in " ".join([str(caught), *getattr(caught, "__notes__", [])]), caught
    else:
        raise AssertionError(f"{call} raised nothing")


def workers_that_exit_after_one_task(context):
    with context.Pool(2, maxtasksperchild=1) as pool:
        assert values(pool.map(shared, range(4), 1)) == [0, 1, 2, 3]
    if context.get_start_method() != "fork":
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor:
            assert values(executor.map(shared, range(2))) == [0, 1]


def put_and_exit(queue):
    queue.put(shared(7))


def a_sender_that_waits_for_its_receiver(context):
    queue = context.Queue()
    process = context.Process(target=put_and_exit, args=(queue,))
    process.start()
    process.join(1)
    assert values([queue.get()]) == [7]
    process.join()


def more_results_than_descriptors(context):
    numbers = list(range(4 * LIMIT))
    with context.Pool(2, maxtasksperchild=LIMIT + 50) as pool:
        # Apart, since the results of one map arrive in any order.
        early, results, late = (pool.map(shared, it, 1) for it in ([0, 1], numbers, [2, 3]))
        assert values(results) == numbers
        assert pool.apply(values, (early,)) == [0, 1]
        expect(OSError, "ulimit -n", pool.apply, values, (late,))
        del early, results, late
        expect(OSError, "share one large tensor", pool.map, shared, numbers, len(numbers))


def a_receiver_with_no_descriptor_left(context):
    with context.Pool(1) as pool:
        pool.apply(shared, (0,))
        hoard = []
        expect(OSError, "Too many", lambda: hoard.extend(iter(lambda: os.dup(0), -1)))
        lost = pool.apply(shared, (1,))
        for fd in hoard:
            os.close(fd)
        for use in (np.asarray, dlferry.from_dlpack, len, lambda x: x.tolist()):
            expect(OSError, "could not receive", use, lost)
        assert values([pool.apply(shared, (2,))]) == [2]


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT, LIMIT))
    context = multiprocessing.get_context(sys.argv[1])
    workers_that_exit_after_one_task(context)
    a_sender_that_waits_for_its_receiver(context)
    more_results_than_descriptors(context)
    a_receiver_with_no_descriptor_left(context)
