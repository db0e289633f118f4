"""Answering a task's chunks on this machine: several at once, and handed on in order."""

import gc
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from onepass.api import Model
from onepass.batch.sources import Chunk
from onepass.batch.task import Piece, Task, answer_with
from onepass.batch.workers import Worker

THREADS = 3  # without workers: one plans while the others' rows run
CHUNK_ROWS = 64
WORKER_CHUNK_ROWS = 256
ROWS_WORTH_WORKERS = 20_000  # fewer are done before the workers have imported PyTorch
MOST_WORKERS = 6


def default_workers(rows: int, on_cpu: bool) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 0 if on_cpu or rows < ROWS_WORTH_WORKERS or cores < 3 else min(MOST_WORKERS, cores - 1)


@dataclass(frozen=True)
class Runner:
    """All that a process needs to answer chunks, here or on Ray."""

    task: Task
    locate: Callable[[], Path]
    load: Callable[[], Model]
    workers: int

    @property
    def threads(self) -> int:
        return self.workers or THREADS

    def chunks(self, skip: int) -> Iterator[Chunk]:
        return self.task.chunks(WORKER_CHUNK_ROWS if self.workers else CHUNK_ROWS, skip)

    @contextmanager
    def started(self) -> Iterator[Callable[[Chunk], Piece]]:
        """Loads the model, and gives a function that any number of threads may call."""
        with ExitStack() as stack:
            workers = [Worker(self.task, self.locate()) for _ in range(self.workers)]  # they start while it loads
            for worker in workers:
                stack.callback(worker.stop)
            model = stack.enter_context(self.load())
            idle: SimpleQueue[Worker] = SimpleQueue()
            for worker in workers:
                worker.wait_until_ready()
                idle.put(worker)
            gc.freeze()  # a full collection would otherwise walk all of PyTorch's objects while the device idles
            stack.callback(gc.unfreeze)

            def directly(chunk: Chunk) -> Piece:
                return self.task.piece(chunk, partial(answer_with, model))

            def through_worker(chunk: Chunk) -> Piece:
                worker = idle.get()
                try:
                    return worker.piece(chunk, model.scheduler) or directly(chunk)
                finally:
                    idle.put(worker)

            yield through_worker if workers else directly


@contextmanager
def answer_here(runner: Runner, skip: int) -> Iterator[Iterator[Piece]]:
    """The pieces after the first `skip` rows."""
    # The model closes first, which frees the threads that wait for it.
    with ThreadPoolExecutor(runner.threads, "onepass-batch") as threads, runner.started() as answer:
        try:
            yield _in_order((threads.submit(answer, chunk) for chunk in runner.chunks(skip)), 2 * runner.threads)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def _in_order(started: Iterator[Future[Piece]], ahead: int) -> Iterator[Piece]:
    pending: deque[Future[Piece]] = deque()
    for future in started:
        pending.append(future)
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
