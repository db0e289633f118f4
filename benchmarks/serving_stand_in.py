"""The real server on a model that takes no time, so that `benchmarks.serving --stand-in` measures the HTTP layer alone.

Every request gets the same plan and the same response. Its future is still settled by another thread.
"""

import argparse
import queue
import tempfile
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import onepass
from onepass.checkpoint.synthetic import write_random_checkpoint
from onepass.scheduler import settle
from onepass.server.process import serve
from onepass.server.settings import Settings


class StandIn:
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            self._model = onepass.load(write_random_checkpoint(Path(scratch, "stand-in")), "cpu")
        self._plan = self._model.plan({"state": "", "questions": {"q": {"type": "noul"}}})
        self._response = self._model.respond(self._plan, self._model.submit(self._plan).result())
        self._futures = queue.SimpleQueue()
        threading.Thread(target=self._settle, daemon=True).start()

    def __getattr__(self, name):
        return getattr(self._model, name)

    def plan(self, request):
        return self._plan

    async def aplan(self, request):
        return self._plan

    def submit(self, plan):
        plan.trees[0].started = time.monotonic()
        self._futures.put(future := Future())
        return future

    def respond(self, plan, logits):
        return self._response

    def _settle(self):
        while True:
            settle(self._futures.get(), {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=Settings.port)
    serve(StandIn, Settings(port=parser.parse_args().port))
