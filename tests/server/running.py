"""Real server processes for the tests, and the requests that several files send."""

import base64
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
from media.made import clip, encoded, moving, picture
from prometheus_client.parser import text_string_to_metric_families
from support import QUESTIONS

ROOT = Path(__file__).parents[2]
KEY = "open-sesame"
MAX_LENGTH = 4000
REQUEST = {"state": "I was charged twice.", "questions": QUESTIONS}
NOUL = {"q": {"type": "noul", "instructions": "Is it so?"}}
PHOTO = encoded(picture())
CLIP = clip(moving(30), "webm", "libvpx", bit_rate=400_000)
# One thread, as test workers and servers share the cores.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "ONEPASS_API_KEY"} | {
    "OMP_NUM_THREADS": "1"
}


def data_url(content, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def refusal(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]


class Server:
    """`onepass serve` on a free port. Files in `folder` make its engine misbehave: see sabotaged.py."""

    def __init__(self, folder, model, *flags, key=None):
        self.folder, self._log = folder, folder / "log"
        command = [sys.executable, Path(__file__).with_name("sabotaged.py"), folder, "serve", model]
        options = ["--port", 0, "--device", "cpu", "--dtype", "float32", "--max-length", MAX_LENGTH, *flags]
        with self._log.open("w") as log:
            environment = ENVIRONMENT | ({"ONEPASS_API_KEY": key} if key else {})
            self.process = subprocess.Popen(map(str, [*command, *options]), stdout=log, stderr=log, env=environment)
        self.client = httpx.Client(timeout=60, trust_env=False, headers={"authorization": f"Bearer {key or 'none'}"})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def url(self):
        return self._logged(r"listening on (\S+);")[1]

    def ready(self):
        self._logged("ready: ")
        return self

    def get(self, path, **options):
        return self.client.get(self.url + path, **options)

    def post(self, request=None, path="/v1/systemone", **options):
        return self.client.post(self.url + path, json=request, **options)

    def answers(self, request, **options):
        response = self.post(request, **options)
        assert response.status_code == 200, response.text
        return response.json()["answers"]

    def metric(self, name, **labels):
        samples = (
            sample for family in text_string_to_metric_families(self.get("/metrics").text) for sample in family.samples
        )
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )

    def begin(self, request, withheld=0):
        """A connection that has sent `request`, but for its last `withheld` bytes."""
        body, address = json.dumps(request).encode(), httpx.URL(self.url)
        connection = socket.create_connection((address.host, address.port), timeout=60)
        head = f"POST /v1/systemone HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body[: len(body) - withheld])
        return connection

    @contextmanager
    def sabotage(self, how):
        (self.folder / how).touch()
        try:
            yield
        finally:
            (self.folder / how).unlink()

    def _logged(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return eventually(found)
