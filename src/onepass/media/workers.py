"""Threads for decoding. Each call has its own, so requests never queue behind one another and leave none behind."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

CORES = min(os.cpu_count() or 1, 16)  # FFmpeg's frame threading gains nothing beyond 16
_PIXELS_AT_ONCE = 72_000_000  # two 8K frames
_clips: set[object] = set()  # being decoded now, in the whole process

Item = TypeVar("Item")
Result = TypeVar("Result")


def lanes_for(jobs: int, pixels: int) -> int:
    """How many jobs to run at once when each works on pictures of that many pixels."""
    return max(1, min(jobs, CORES, _PIXELS_AT_ONCE // pixels))


@contextmanager
def decoder_threads() -> Iterator[int]:
    """How many threads one more clip may decode on.

    Alone it gets two a core, because a frame thread mostly waits for the frames it refers to. Beside others it gets
    few: threads then only cost CPU time, and a quarter of the cores must stay free for everything else.
    """
    _clips.add(clip := object())
    try:
        yield 2 * CORES if len(_clips) == 1 else max(1, CORES * 3 // 4 // len(_clips))
    finally:
        _clips.remove(clip)


@contextmanager
def threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """A pool that drops its queued work on the way out."""
    pool = ThreadPoolExecutor(count, "onepass-media")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def results_ahead(futures: Iterable[Future[Result]], ahead: int) -> Iterator[Result]:
    """Results in order, drawing from the lazy `futures` at most `ahead` beyond the one awaited."""
    started: deque[Future[Result]] = deque()
    for future in futures:
        started.append(future)
        while started and (len(started) > ahead or started[0].done()):
            yield started.popleft().result()
    while started:
        yield started.popleft().result()


def map_ahead(work: Callable[[Item], Result], items: Iterable[Item], lanes: int) -> Iterator[Result]:
    """`map` on `lanes` threads, in bounded memory."""
    if lanes == 1:
        yield from map(work, items)
        return
    with threads(lanes) as pool:
        yield from results_ahead((pool.submit(work, item) for item in items), lanes)
