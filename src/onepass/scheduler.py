"""Packing concurrent calls into passes. There is no timer: a pass takes whatever is waiting when the device is free."""

import asyncio
import os
import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import accumulate

import torch

from onepass.engine.runner import Engine, Launched, Logits
from onepass.engine.work import Part, Shared
from onepass.errors import EngineError, RequestError
from onepass.prompt.tokens import Segment, Tree

TOWER_TURN_PIXELS = 2 << 20  # encoded between two passes: one photo, which takes about as long as a full pass
CONSIDERED_JOBS = 512  # the oldest, for each pass; looking at all of a long queue would take longer than the pass
CLOSING_SECONDS = 20  # for the layer that is running
POLLED_TOKENS = 512  # a pass this small is started from an event loop,
POLL_SECONDS = 0.003  # which watches it for this long before it leaves it to the worker


class Job:
    """One tree. Cancelling its future drops the branches that have not started."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.shared = tree, Shared(tree.prefix)
        self.waiting = deque(tree.branches)
        self.waiting_tokens = sum([branch.length for branch in tree.branches])
        self.logits: Logits = {}
        self.future: Future[Logits] = Future()
        self.encodes_ahead = True

    @property
    def awaits_tower(self) -> bool:
        return bool(self.shared.sights and self.encodes_ahead and self.shared.unseen())

    @property
    def cost(self) -> int:
        return self.shared.unread + self.waiting_tokens

    @property
    def least_cost(self) -> int:
        return self.shared.unread + self.waiting[0].length

    def take(self, room: int) -> tuple[list[Segment], int]:
        """The next branch and as many more as fit in `room` tokens, and their tokens."""
        self.tree.started = self.tree.started or time.monotonic()
        branches = [self.waiting.popleft()]
        tokens = branches[0].length
        while self.waiting and tokens + self.waiting[0].length <= room:
            branches.append(self.waiting.popleft())
            tokens += branches[-1].length
        self.waiting_tokens -= tokens
        return branches, tokens


def settle(future: Future[Logits], outcome: Logits | BaseException) -> None:
    with suppress(InvalidStateError):  # it was cancelled, or has already failed
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


Batch = dict[Job, list[Segment]]
Running = list[tuple[Batch, Launched]]


class Scheduler:
    """Each pass serves the oldest job first, so none starves, and fills up with the shortest, so they wait least.

    A worker thread drives the engine. A call that finds a GPU idle drives it itself, and saves two thread wakes.
    On a CPU none does, since OpenMP's threads and oneDNN's compiled kernels would be kept for each caller.
    """

    def __init__(self, engine: Engine, pass_tokens: int) -> None:
        self.engine, self.pass_tokens = engine, pass_tokens
        self.failure: EngineError | None = None  # once set, every job fails with it
        self.passes = self.tokens = 0  # totals so far
        self._queue: list[Job] = []  # jobs with branches left to start, oldest first
        self._unfinished: set[Future[Logits]] = set()
        self._parked: Running = []  # started by an event loop; whoever drives next collects it
        self._driving = False
        self._progress = 0.0  # when the driver last got something done
        self._process = os.getpid()
        self._changed = threading.Condition()
        self._worker = threading.Thread(target=self._work, name="onepass-scheduler", daemon=True)
        self._worker.start()

    def check_usable(self) -> None:
        if self.failure:
            raise EngineError(*self.failure.args)
        if os.getpid() != self._process:
            raise EngineError("a model cannot be used across a fork; load it in the process that calls it")

    def submit(self, job: Job) -> Future[Logits]:
        with self._changed:
            self.check_usable()
            self._queue.append(job)
            self._track(job)
            if not self._driving:
                self._changed.notify()
        return job.future

    def run(self, job: Job) -> Logits:
        alone = self.engine.on_gpu and job.cost <= self.pass_tokens and self._claim(job)
        try:
            if not alone:
                return self.submit(job).result()
            self._collect(self._launch({job: job.take(job.cost)[0]}))
            return job.future.result()
        finally:
            job.future.cancel()  # if the caller was interrupted
            if alone:
                self._release()

    async def arun(self, job: Job) -> Logits:
        replays = self.engine.graphs and not job.shared.cache_key  # so starting it does not block the loop
        if not (replays and job.cost <= POLLED_TOKENS and self._claim(job)):
            return await asyncio.wrap_future(self.submit(job))
        try:
            self._parked = running = self._launch({job: job.take(job.cost)[0]})
        finally:
            self._release()  # never held across an await: the next task may make a blocking call
        deadline, done = time.monotonic() + POLL_SECONDS, False
        try:
            while self._parked is running and not done and time.monotonic() < deadline:
                await asyncio.sleep(0)
                with suppress(RuntimeError):  # the worker meets a device's fault again, and reports it
                    done = all(launched.is_done() for _, launched in running)
        finally:
            with self._changed:
                if done := done and self._parked is running:
                    self._parked = []
                elif self._parked:
                    self._changed.notify()
        if done:
            self._collect(running)
        return job.future.result() if job.future.done() else await asyncio.wrap_future(job.future)

    @property
    def stalled_seconds(self) -> float:
        """How long the device has been working without finishing a pass, or a layer of a long one."""
        return time.monotonic() - self._progress if self._driving else 0.0

    def abort(self, reason: str) -> None:
        """Fail every job, now and from now on."""
        with self._changed:
            self.failure = self.failure or EngineError(reason)
            self._queue.clear()
            self._changed.notify()
        for future in self._unfinished.copy():
            settle(future, EngineError(reason))

    def close(self) -> None:
        self.abort("the model was closed")
        if threading.current_thread() is not self._worker:
            self._worker.join(CLOSING_SECONDS)  # a thread that is inside PyTorch when Python exits aborts the process
        self.engine.release()

    def _track(self, job: Job) -> None:
        self._unfinished.add(job.future)
        job.future.add_done_callback(self._unfinished.discard)

    def _claim(self, job: Job) -> bool:
        """Become the driver, for this job alone, if nothing else is going on."""
        with self._changed:
            if self._driving or self._queue or self._parked or self.failure:
                return False
            self._driving, self._progress = True, time.monotonic()
            self._track(job)
            return True

    def _release(self) -> None:
        with self._changed:
            self._driving = False
            if self._queue:
                self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.failure or ((self._queue or self._parked) and not self._driving))
                if self.failure:
                    return
                self._driving, self._progress = True, time.monotonic()
                running, self._parked = self._parked, []
            try:
                self._drain(running)
            except Exception as error:
                self.abort(f"the scheduler failed: {error!r}")
            self._release()

    def _drain(self, running: Running) -> None:
        while running := running or self._start([]):
            following = self._start(running) if self._worth_queueing(running) else []
            self._collect(running)
            running = following

    def _worth_queueing(self, running: Running) -> bool:
        """Whether to start the next pass behind this one. Text that arrives after that waits a pass longer.

        So while text is being served, a pass that it would not half fill is left to grow.
        """
        serving_text = any(not job.shared.sights for batch, _ in running for job in batch)
        with self._changed:
            text_tokens = sum([job.cost for job in self._queue[:CONSIDERED_JOBS] if not job.shared.sights])
        return self.engine.on_gpu and (not serving_text or text_tokens >= self.pass_tokens // 2)

    def _start(self, earlier: Running) -> Running:
        """A pass, and behind it the tower for the next one: no answer waits for media that it does not read."""
        running = self._launch(self._fill(), earlier)
        if not self.engine.on_gpu:  # the pass has already run
            self._collect(running)
        return running + self._encode_ahead()

    def _encode_ahead(self) -> Running:
        with self._changed:
            jobs = self._queue[:CONSIDERED_JOBS]
        unseen = [(job, sight) for job in jobs if job.awaits_tower for sight in job.shared.unseen()]
        if not unseen:
            return []
        totals = accumulate(sight.unseen_pixels for _, sight in unseen)
        chosen = unseen[: max(1, sum(total <= TOWER_TURN_PIXELS for total in totals))]
        try:
            return [({}, self.engine.encode([sight for _, sight in chosen]))]
        except Exception:  # their own passes try again, and tell whose fault it is
            for job, _ in chosen:
                job.encodes_ahead = False
            return []

    def _fill(self, beside: Batch | None = None) -> Batch:
        """Take the next pass from the queue. One that runs `beside` a long pass is short, and shares no job with it."""
        with self._changed:
            considered = [job for job in self._queue[:CONSIDERED_JOBS] if not job.future.done()]
            jobs = self._ready(considered, beside or {})
            batch: Batch = {}
            room = self.pass_tokens
            if jobs and not beside:
                oldest = jobs[0]
                if oldest.least_cost > room:  # it runs alone, and lets short passes in between its layers
                    batch[oldest], room = oldest.take(room)[0], 0
                else:
                    batch[oldest], tokens = oldest.take(room // 2 - oldest.shared.unread)
                    room -= oldest.shared.unread + tokens
            for job in sorted(jobs, key=lambda job: job.cost):
                unread = 0 if job in batch else job.shared.unread
                if job.waiting and unread + job.waiting[0].length <= room:
                    branches, tokens = job.take(room - unread)
                    batch.setdefault(job, []).extend(branches)
                    room -= unread + tokens
            self._queue[:CONSIDERED_JOBS] = [job for job in considered if job.waiting]
            return batch

    def _ready(self, jobs: list[Job], beside: Batch) -> list[Job]:
        """Those that can run now. Of jobs with the same prefix, one reads it and the others wait to find it cached."""
        ready, being_read = [], {job.shared.cache_key for job in beside}
        for job in jobs:
            if job.shared.unread and (key := job.shared.cache_key):
                if key in self.engine.prefix_cache:
                    job.shared.memory = self.engine.prefix_cache.get(key)
                elif key in being_read:
                    continue
                being_read.add(key)
            if not job.awaits_tower and job not in beside:
                ready.append(job)
        return ready

    def _launch(self, batch: Batch, earlier: Running | None = None, more: bool = False) -> Running:
        """Start a pass. If that fails, start its halves, so that only a branch that cannot run alone fails its job."""
        batch = {job: branches for job, branches in batch.items() if not job.future.done()}
        if not batch:
            return []
        parts = [Part(job.shared, branches, more or bool(job.waiting)) for job, branches in batch.items()]
        tokens = sum([part.shared.unread + sum([branch.length for branch in part.branches]) for part in parts])

        is_long = tokens > self.pass_tokens

        def meanwhile() -> None:
            if all(job.future.done() for job in batch):
                raise _Abandoned
            self._progress = time.monotonic()
            if is_long:
                self._collect(earlier or [])
                self._collect(self._launch(self._fill(beside=batch)))
                self._collect(self._encode_ahead())

        try:
            launched = self.engine.launch(parts, meanwhile if is_long or not self.engine.on_gpu else None)
            self.passes, self.tokens = self.passes + 1, self.tokens + tokens
            return [(batch, launched)]
        except _Abandoned:
            return []
        except torch.AcceleratorError as error:
            self.abort(f"the device failed: {error}")
            return []
        except torch.OutOfMemoryError:
            failure: Exception = RequestError(
                f"a prompt of {tokens:,} tokens does not fit in the free memory of {self.engine.device}",
                "out_of_memory",
            )
        except Exception as error:
            failure = EngineError(f"the pass failed: {error!r}")
            failure.__cause__ = error
        # Out of the handlers, whose traceback keeps the failed pass's tensors alive.
        if not (halves := _halve(batch)):
            settle(next(iter(batch)).future, failure)
            return []
        return [*self._launch(halves[0], earlier, more or len(batch) == 1), *self._launch(halves[1], earlier, more)]

    def _collect(self, running: Running) -> None:
        """Wait for these passes and hand out their logits, emptying the list."""
        while running:
            batch, launched = running.pop(0)
            try:
                logits = launched.wait()
            except RuntimeError as error:  # a fault inside a kernel leaves the device unusable
                return self.abort(f"the device failed: {error}")
            self._progress = time.monotonic()
            for job, branches in batch.items():
                job.logits.update({branch: logits[branch] for branch in branches})
                if len(job.logits) == len(job.tree.branches):
                    settle(job.future, job.logits)


class _Abandoned(Exception):
    """Nobody is waiting for the pass any more."""


def _halve(batch: Batch) -> tuple[Batch, Batch] | None:
    jobs = list(batch.items())
    if len(jobs) > 1:
        return dict(jobs[: len(jobs) // 2]), dict(jobs[len(jobs) // 2 :])
    [(job, branches)] = jobs
    middle = len(branches) // 2
    return ({job: branches[:middle]}, {job: branches[middle:]}) if middle else None
