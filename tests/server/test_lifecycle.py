"""Starting, overload, deadlines, disconnects, a failing engine and shutting down."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from server.running import NOUL, REQUEST, Server, eventually, refusal
from support import assert_close

from onepass.server.admission import Admission, Ticket
from onepass.server.faults import Fault
from onepass.server.settings import Limits

SHORT = {"state": "Short.", "questions": NOUL}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@contextmanager
def stalled(server, pool):
    """Holds the engine inside the pass of a first request, and gives the future of its response."""
    with server.sabotage("stall"):
        first = pool.submit(server.post, SHORT)
        eventually((server.folder / "stalling").exists)
        yield first


def wait_for_queue(server, requests):
    eventually(lambda: server.metric("onepass_queued_requests") == requests)


def test_ready_comes_after_the_warm_up_and_a_full_queue_gets_429(base_folder, tmp_path, pool):
    (tmp_path / "stall").touch()
    with Server(tmp_path, base_folder, "--max-queued-requests", 2) as server:
        eventually((tmp_path / "stalling").exists)
        health = server.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "warming")
        assert server.get("/health/live").status_code == 200
        assert refusal(server.post(SHORT), 503)["code"] == "not_ready"
        (tmp_path / "stall").unlink()
        assert server.ready().get("/health").json() == {"status": "ready", "reason": None, "model": "base"}

        with stalled(server, pool) as first:
            second = pool.submit(server.post, SHORT)
            wait_for_queue(server, 2)
            third = server.post(SHORT)
            assert (refusal(third, 429)["code"], third.headers["retry-after"]) == ("overloaded", "1")
        assert [first.result().status_code, second.result().status_code, server.post(SHORT).status_code] == [200] * 3


@pytest.mark.parametrize("unit", ["bytes", "tokens"])
def test_large_requests_neither_starve_nor_shut_out_small_ones(unit):
    admission = Admission(Limits(**{f"max_queued_{unit}": 100_000}))
    with Ticket(admission) as small, Ticket(admission) as large, Ticket(admission) as late:
        small.hold(unit, 100)
        large.hold(unit, 500_000)
        late.hold(unit, 100)
        with pytest.raises(Fault, match=f"the queue is full, at 100,000 {unit}"):
            late.hold(unit, 90_000)
    assert set(admission.held.values()) == {0}


def test_work_is_dropped_on_disconnect_and_on_deadline(server, pool):
    tokens, left = server.metric("onepass_pass_tokens_total"), server.metric("onepass_requests_total", status="499")
    with stalled(server, pool) as first:
        with server.begin(REQUEST), server.begin(REQUEST, withheld=5):
            wait_for_queue(server, 3)
        wait_for_queue(server, 1)
        late = server.post(REQUEST | {"options": {"deadline_ms": 100}})
        assert refusal(late, 504)["code"] == "deadline_exceeded"
    answered = [first.result(), server.post(SHORT)]
    assert server.metric("onepass_requests_total", status="499") == left + 2
    assert server.metric("onepass_pass_tokens_total") - tokens == sum(
        response.json()["usage"]["input_tokens"] for response in answered
    )


def test_running_out_of_memory_fails_only_the_oversized_request(server, pool):
    expected = server.answers(SHORT)
    with server.sabotage("memory"):
        with stalled(server, pool):
            large = pool.submit(server.post, SHORT | {"state": "x" * 350})
            neighbour = pool.submit(server.answers, SHORT)
            wait_for_queue(server, 3)
        assert refusal(large.result(), 413)["reason"] == "out_of_memory"
    assert_close(neighbour.result(), expected)


def test_a_model_fault_is_never_inside_a_200(server):
    with server.sabotage("nan"):
        assert refusal(server.post(SHORT), 500)["question_error"] == "invalid_model_output"
        assert server.answers(SHORT, path="/v1/decisions")["q"]["error"] == "invalid_model_output"


def assert_dead(server, words):
    for path in ("/health", "/health/live"):
        response = server.get(path)
        assert (response.status_code, response.json()["status"]) == (503, "failed")
    assert words in refusal(server.post(SHORT), 503)["message"]
    assert server.metric("onepass_live") == 0
    eventually(lambda: words in server.log)


def test_a_stalled_engine_fails_those_who_wait(base_folder, tmp_path, pool):
    with Server(tmp_path, base_folder, "--stall-seconds", 0.5) as server, stalled(server.ready(), pool) as first:
        assert "stalled" in refusal(first.result(), 503)["message"]
        assert_dead(server, "the engine stalled")


def test_a_dead_device_turns_health_red(base_folder, tmp_path):
    with Server(tmp_path, base_folder) as server:
        with server.ready().sabotage("device"):
            refusal(server.post(SHORT), 503)
        assert_dead(server, "the device failed")


def refuses_connections(server):
    with socket.socket() as attempt:
        return attempt.connect_ex(("127.0.0.1", int(server.url.rpartition(":")[2]))) != 0


def test_sigterm_drains(base_folder, tmp_path, pool):
    with Server(tmp_path, base_folder) as server:
        with stalled(server.ready(), pool) as first:
            server.process.terminate()
            eventually(lambda: refuses_connections(server))
        assert first.result().status_code == 200
        assert server.process.wait(60) == 0


def test_a_drain_has_an_end(base_folder, tmp_path, pool):
    with Server(tmp_path, base_folder, "--drain-seconds", 0.3) as server:
        with stalled(server.ready(), pool) as first:
            server.process.terminate()
            assert "shutting down" in refusal(first.result(), 503)["message"]
        assert server.process.wait(60) == 0


def test_long_context_and_a_stalled_upload(base_folder, tmp_path):
    folder = shutil.copytree(base_folder, tmp_path / "model")
    config = folder / "decision_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"validated_length": 400}))
    request, path = SHORT | {"state": "x" * 400}, "/v1/systemone/count_tokens"
    with Server(tmp_path, folder, "--request-seconds", 2) as server, server.ready().begin(SHORT, withheld=5) as upload:
        assert "long_context raises it" in refusal(server.post(request, path), 400)["message"]
        assert server.post(request | {"options": {"long_context": True}}, path).status_code == 200
        assert server.post(request, path, headers={"TypeSafe-Danger-Zone-Long-Context": "true"}).status_code == 200
        assert upload.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize(("fault", "words"), [("files", "config.json"), ("nan", "failed its self-check")])
def test_a_model_that_cannot_serve_ends_the_process(base_folder, tmp_path, fault, words):
    (tmp_path / fault).touch()
    with Server(tmp_path, tmp_path if fault == "files" else base_folder) as server:
        assert server.process.wait(60) == 2
        assert words in server.log.splitlines()[-1]
        assert "Traceback" not in server.log


def test_a_port_in_use_is_named(server, tmp_path):
    with Server(tmp_path, "unused", "--port", server.url.rpartition(":")[2]) as second:
        assert second.process.wait(60) == 2
        assert "cannot listen on 127.0.0.1 port" in second.log
