"""Keys, origins, limits, and what a request cannot make the server do."""

import gzip
import json
import socket
import subprocess
import sys

import pytest
from media.made import encoded, picture
from server.running import CLIP, KEY, NOUL, PHOTO, REQUEST, data_url, refusal

from onepass.cli import main
from onepass.server.access import Access
from onepass.server.faults import Fault
from onepass.server.settings import Settings


@pytest.mark.parametrize("authorization", ["", "Bearer wrong", f"Bearer {KEY}x", f"Basic {KEY}", b"Bearer \xff"])
def test_the_key_is_needed(keyed, authorization):
    headers = {"authorization": authorization}
    for response in (keyed.post(REQUEST, headers=headers), keyed.get("/metrics", headers=headers)):
        assert refusal(response, 401)["type"] == "authentication_error"
    for public in ("/health", "/health/live", "/", "/openapi.json"):
        assert keyed.get(public, headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:1", "origin": "http://localhost:2"}, 403),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ({"host": "127.0.0.1.rebound.example"}, 403),
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
    ],
    ids=str,
)
def test_other_origins_cannot_use_a_keyless_server(server, keyed, headers, status):
    response = server.post(REQUEST, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers
    assert keyed.post(REQUEST, headers=headers).status_code == 200


def test_allow_unauthenticated_takes_any_host_but_no_other_origin():
    access = Access(Settings(allow_unauthenticated=True))
    access.check({b"host": b"gpu.example", b"origin": b"https://gpu.example"})
    with pytest.raises(Fault, match="another origin"):
        access.check({b"host": b"gpu.example", b"origin": b"https://other.example"})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "--allow-unauthenticated"),
        (["--api-key", ""], "the API key is empty"),
        (["--max-questions", "0"], "--max-questions must be a positive number"),
        (["--port", "70000"], "--port must be from 0 to 65535"),
    ],
)
def test_unsafe_or_senseless_flags_stop_the_start(flags, words, capsys, monkeypatch):
    monkeypatch.delenv("ONEPASS_API_KEY", raising=False)
    assert main(["serve", "unused", *flags]) == 2
    assert words in capsys.readouterr().err


def test_the_server_starts_without_pytorch():
    code = "import sys, onepass.cli.serve, onepass.server.process; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_path_is_read_and_no_url_is_fetched(server, tmp_path):
    (path := tmp_path / "photo.png").write_bytes(PHOTO)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for source in (str(path), path.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/photo.png"):
            message = {"role": "user", "content": [{"type": "input_image", "image_url": source}]}
            for request in (
                REQUEST | {"images": [source]},
                REQUEST | {"videos": [source]},
                REQUEST | {"assets": {"charged": source}},
                {"input": [message], "questions": [{"type": "predicate", "instructions": "?"}]},
            ):
                assert "must be a base64 data URL" in refusal(server.post(request, "/v1/decisions"), 400)["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_limits_on_the_body(keyed):
    body = json.dumps(REQUEST).encode().ljust(300_000)
    zipped = {"content-encoding": "gzip"}
    assert keyed.post(content=body).status_code == 200
    assert keyed.post(content=gzip.compress(body), headers=zipped).status_code == 200
    for response in (
        keyed.post(content=body + b" "),
        keyed.post(content=iter([body, b" "])),  # chunked, so of no stated length
        keyed.post(content=gzip.compress(body + b" "), headers=zipped),
    ):
        assert refusal(response, 413)["limit"] == 300_000


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"questions": dict.fromkeys("abcdefghi", NOUL["q"])}, 413, "9 questions; the limit is 8"),
        ({"state": "x" * 2000}, 400, "maximum context length of a whole request is 5000"),
        ({"images": [data_url(encoded(picture(32, 32)))] * 3}, 413, "3 images and videos; the limit is 2"),
        ({"images": [data_url(encoded(picture(400, 400), "JPEG"))]}, 400, "the limit is 100,000"),
        ({"videos": [data_url(CLIP)]}, 400, "the limit is 2 s"),
    ],
    ids=["questions", "tokens", "media", "pixels", "duration"],
)
def test_limits_on_the_content(keyed, fields, status, words):
    assert words in refusal(keyed.post(REQUEST | fields), status)["message"]


def test_request_content_is_never_logged(server):
    secret = "hunter2"
    request = {"state": secret, "questions": {secret: {"type": "noul"}}}
    responses = [server.post(request), server.post(request | {"model": secret}), server.get(f"/{secret}?{secret}")]
    with server.sabotage("bug"):
        (server.folder / "bug").write_text(secret)
        responses.append(server.post(request))
    assert [response.status_code for response in responses] == [200, 404, 404, 500]
    assert all(response.headers["x-request-id"] in server.log for response in responses)
    assert "failed with KeyError" in server.log
    assert secret not in server.log + server.get("/metrics").text + responses[-1].text
    assert server.get("/health").status_code == 200
