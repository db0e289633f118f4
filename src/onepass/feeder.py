"""Getting a plan's trees to the scheduler: cache look-ups and decoding, off the thread that drives the device."""

import asyncio
from collections import deque
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing

from onepass.engine.runner import Logits
from onepass.engine.work import Sight
from onepass.media import Visual, decode
from onepass.prompt.planner import Plan
from onepass.prompt.tokens import Tree
from onepass.scheduler import Job, Scheduler, settle

MIN_CACHED_PREFIX = 256  # tokens; a shorter text costs less to read again than its states cost to keep
TREES_IN_FLIGHT = 3  # of one request, which bounds the frames that a long Track holds
IMAGE_REQUESTS = 16  # decoding or running at once
VIDEO_REQUESTS = 4


class Feeder:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._engine = scheduler, scheduler.engine
        # Two pools, so that photos never queue behind clips. Text needs neither.
        self._images = ThreadPoolExecutor(IMAGE_REQUESTS, "onepass-images")
        self._videos = ThreadPoolExecutor(VIDEO_REQUESTS, "onepass-videos")

    def run(self, plan: Plan) -> Logits:
        """Decode on this thread, and wait."""
        if not plan.request.has_media:
            return self._scheduler.run(self._job(plan.trees[0])) if plan.trees else {}
        return self._feed(plan, Future())

    async def arun(self, plan: Plan) -> Logits:
        if plan.trees and not plan.request.has_media:
            return await self._scheduler.arun(self._job(plan.trees[0]))
        return await asyncio.wrap_future(self.submit(plan))

    def submit(self, plan: Plan) -> Future[Logits]:
        """Return at once. Cancelling the future drops whatever has not started."""
        if plan.trees and not plan.request.has_media:
            return self._scheduler.submit(self._job(plan.trees[0]))
        future: Future[Logits] = Future()

        def feed() -> None:
            try:
                settle(future, self._feed(plan, future))
            except Exception as error:
                settle(future, error)

        if plan.trees:
            self._scheduler.check_usable()
            (self._videos if plan.request.videos else self._images).submit(feed)
        else:
            future.set_result({})
        return future

    def _job(self, tree: Tree) -> Job:
        self._scheduler.check_usable()
        job, prefix, cache = Job(tree), tree.prefix, self._engine.prefix_cache
        if (
            prefix
            and (prefix.length >= MIN_CACHED_PREFIX or any(prefix.media()))
            and self._engine.memory_bytes(prefix.length) < cache.budget
        ):
            job.shared.cache_key = prefix.digest()
            job.shared.memory = cache.get(job.shared.cache_key)
        return job

    def _feed(self, plan: Plan, outcome: Future[Logits]) -> Logits:
        """Run each tree as soon as its media are decoded. Only jobs that are yet to finish hold pixels."""

        def stop_if_unwanted() -> None:
            if outcome.cancelled():
                raise CancelledError
            self._scheduler.check_usable()

        stop_if_unwanted()
        blocked = list(map(self._job, plan.trees))
        undecoded = self._attach_sights(blocked)
        running: deque[Future[Logits]] = deque()
        logits: Logits = {}

        def drop(_: object = None) -> None:
            for future in running.copy():
                future.cancel()

        outcome.add_done_callback(drop)
        stage = self._engine.stage_pixels if self._engine.graphs else None
        try:
            with closing(decode(list(undecoded), stage, stop_if_unwanted)) as decoded:
                while blocked:
                    stop_if_unwanted()
                    pending = set(undecoded.values())
                    job = next((job for job in blocked if pending.isdisjoint(job.shared.sights.values())), None)
                    if job is None:
                        visual, pixels = next(decoded)
                        undecoded.pop(visual).pixels = pixels
                        continue
                    blocked.remove(job)
                    running.append(job.future)
                    if len(plan.trees) == 1:
                        return self._scheduler.run(job)
                    self._scheduler.submit(job)
                    if len(running) == TREES_IN_FLIGHT:
                        logits |= running[0].result()
                        running.popleft()
            for future in running:
                logits |= future.result()
            return logits
        finally:
            drop()

    def _attach_sights(self, jobs: list[Job]) -> dict[Visual, Sight]:
        """Give each job the media that it must embed, one sight per content. Returns those that no cache has."""
        sights: dict[bytes, Sight] = {}
        undecoded: dict[Visual, Sight] = {}
        for job in jobs:
            prefix = job.shared.prefix
            segments = [prefix, *job.waiting] if prefix and job.shared.unread else job.waiting
            visuals = [span.visual for segment in segments for span in segment.media()]
            for visual in visuals:
                if visual.key not in sights:
                    sights[visual.key] = Sight(
                        visual.key, visual.size, embeddings=self._engine.tower_cache.get(visual.key)
                    )
                    if sights[visual.key].embeddings is None:
                        undecoded[visual] = sights[visual.key]
            job.shared.sights = {visual: sights[visual.key] for visual in visuals}
        return undecoded
