"""Work on another thread, with no help from the main one."""

import functools
import operator
import queue
from concurrent.futures import ThreadPoolExecutor


def on_a_joined_thread(work):
    """Runs `work` while the main thread, whose pending calls empty dlferry's queue, is blocked."""
    start, finish = queue.SimpleQueue(), queue.SimpleQueue()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: start.get()())
        future.add_done_callback(finish.put)
        # `map` makes both calls from C, so no pending call can run between them.
        list(map(operator.call, [functools.partial(start.put, work), finish.get]))
    return future.result()
