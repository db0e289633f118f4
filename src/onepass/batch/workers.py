"""Processes that plan rows and word their answers, since one interpreter cannot do that as fast as a GPU answers.

A worker has the tokenizer and no weights. For each chunk it sends all the prompts as one array, and gets their logits
back as another. That takes prompts that stand alone: text, on a model that does not read once.
"""

import gc
import multiprocessing
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onepass.answers import respond
from onepass.batch.asking import Request
from onepass.batch.columns import Outcome
from onepass.batch.sources import Chunk
from onepass.batch.task import Piece, Task, each
from onepass.checkpoint.config import Config
from onepass.errors import EngineError, RequestError
from onepass.media import MediaLimits
from onepass.prompt.planner import Planner
from onepass.prompt.tokens import Segment, Span, Tree
from onepass.prompt.vocabulary import Ids, Vocabulary
from onepass.request import parse_request
from onepass.scheduler import Job, Scheduler

LAST_TOKEN = (-1,)  # where a choice, noul or score is read


class Prompts(NamedTuple):
    ids: Ids
    lengths: list[int]

    @classmethod
    def of(cls, branches: list[Segment]) -> "Prompts":
        ids = np.concatenate([span.ids for branch in branches for span in branch.spans])
        return cls(ids, [branch.length for branch in branches])

    def tree(self) -> Tree:
        bounds = pairwise(accumulate(self.lengths, initial=0))
        return Tree(None, [Segment([Span(self.ids[start:end])], readouts=LAST_TOKEN) for start, end in bounds])


class Worker:
    """The end that the model's process holds."""

    def __init__(self, task: Task, checkpoint: Path) -> None:
        context = multiprocessing.get_context("spawn")  # a fork is unsafe beside CUDA and threads
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_work, args=(far_end, task, checkpoint), daemon=True)
        self._process.start()
        far_end.close()

    def wait_until_ready(self) -> None:
        with self._talking():
            self._pipe.recv()

    def piece(self, chunk: Chunk, scheduler: Scheduler) -> Piece | None:
        """None if the rows must go to the model one by one."""
        with self._talking():
            self._pipe.send(chunk)
            reply = self._pipe.recv()
            if isinstance(reply, Prompts):
                self._pipe.send(_logits(reply.tree(), scheduler))
                reply = self._pipe.recv()
            return reply

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            raise EngineError("a worker process died. Run the command again to go on; --workers 0 uses none") from None


def _logits(tree: Tree, scheduler: Scheduler) -> np.ndarray | None:
    try:
        logits = scheduler.submit(Job(tree)).result()
    except RequestError:  # one prompt is too long for the device's memory, and must not fail the others
        return None
    return np.concatenate([logits[branch] for branch in tree.branches])


class _Declined(Exception):
    """The chunk cannot run as one job."""


def _work(pipe: Connection, task: Task, checkpoint: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    config = Config.read(checkpoint)
    planner = Planner(config, Vocabulary(checkpoint, config), MediaLimits(), max_length=None)
    gc.freeze()

    def answer(requests: list[Request | RequestError]) -> list[Outcome]:
        parsed = each(lambda request: parse_request(config, **request), requests)
        if any(not isinstance(request, RequestError) and request.has_media for request in parsed):
            raise _Declined
        plans = each(planner.plan, parsed)
        trees = [tree for plan in plans if not isinstance(plan, RequestError) for tree in plan.trees]
        logits = run([branch for tree in trees for branch in tree.branches]) if trees else {}
        return each(lambda plan: respond(plan, logits, config.decision, "system-one", model_name=""), plans)

    def run(branches: list[Segment]) -> dict[Segment, np.ndarray]:
        pipe.send(Prompts.of(branches))
        if (logits := pipe.recv()) is None:
            raise _Declined
        return dict(zip(branches, logits[:, None], strict=True))

    with suppress(EOFError, ConnectionError):  # the parent is gone
        pipe.send("ready")
        while True:
            try:
                pipe.send(task.piece(pipe.recv(), answer))
            except _Declined:
                pipe.send(None)
