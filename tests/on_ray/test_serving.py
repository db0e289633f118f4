"""`onepass serve --replicas 2`, on a real Ray."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from on_ray.processes import PATIENCE, assert_private, running, titled
from server.running import KEY, REQUEST, eventually
from support import assert_close
from typesafe_sdk import TypeSafeClient

REPLICA = "ServeReplica"


@pytest.fixture(scope="module")
def served(base_folder, tmp_path_factory):
    """The process, and a client with the key. It must end cleanly on SIGTERM."""
    log = tmp_path_factory.mktemp("replicas") / "log"
    flags = ["--replicas", 2, "--port", 0, "--device", "cpu", "--dtype", "float32", "--api-key", KEY]
    with running(log, "-m", "onepass", "serve", base_folder, *flags, "--max-request-bytes", 5000) as process:
        eventually(lambda: "ready: " in log.read_text() or process.poll() is not None, PATIENCE)
        assert process.poll() is None, log.read_text()
        url, headers = re.search(r"listening on (\S+);", log.read_text())[1], {"authorization": f"Bearer {KEY}"}
        with httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False) as client:
            yield process, client
        process.terminate()
        assert process.wait(PATIENCE) == 0, log.read_text()


def answers_by_replica(client):
    """Asks until two processes have answered. A request's id begins with its process's."""
    answers = {}

    def ask():
        response = client.post("/v1/systemone", json=REQUEST).raise_for_status()
        answers[response.headers["x-typesafe-request-id"][:20]] = response.json()["answers"]
        return len(answers) == 2

    eventually(ask, PATIENCE)
    return answers


def test_both_replicas_answer_as_one_process_does(served, base_model):
    for answers in answers_by_replica(served[1]).values():
        assert_close(answers, base_model(**REQUEST)["answers"])


def test_the_routes_the_key_and_the_limits_are_the_same(served):
    process, client = served
    assert_private(process)
    for path in ("/", "/health", "/metrics", "/v1/models", "/openapi.json"):
        assert client.get(path).status_code == 200
    assert client.post("/v1/systemone", json=REQUEST, headers={"authorization": "Bearer wrong"}).status_code == 401
    assert client.post("/v1/systemone", json=REQUEST | {"state": "a" * 5000}).status_code == 413


def test_the_sdk_hides_a_killed_replica_and_ray_replaces_it(served):
    process, client = served
    before, done, answered = answers_by_replica(client), threading.Event(), []

    def keep_asking():
        with TypeSafeClient(base_url=str(client.base_url), api_key=KEY, timeout=PATIENCE) as sdk:
            while not done.is_set():
                answered.append(sdk.system_one(REQUEST["state"], REQUEST["questions"]))

    with ThreadPoolExecutor() as threads:
        callers = [threads.submit(keep_asking) for _ in range(4)]
        try:
            eventually(lambda: len(answered) > 8 or any(caller.done() for caller in callers), PATIENCE)
            titled(process, REPLICA)[0].kill()
            enough = len(answered) + 20
            eventually(lambda: len(answered) > enough or any(caller.done() for caller in callers), PATIENCE)
        finally:
            done.set()
    for caller in callers:
        caller.result()
    assert len(answers_by_replica(client).keys() - before.keys()) == 1
