"""A bounded soak: good requests among bad ones and disconnects."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from media.made import encoded, picture
from server.running import MAX_LENGTH, NOUL, Server, data_url, eventually
from support import assert_close

CLIENTS = 12
ROUND = 400  # requests
BALLAST = bytes(1 << 20)  # after a picture's end, so that every request that leaked would show
BAD = [
    {"state": "No questions."},
    {"state": "x" * MAX_LENGTH, "questions": NOUL},
    {"state": "No image.", "questions": {"q": {"type": "box", "instructions": "The cat"}}},
    {"state": "Cut short.", "questions": NOUL, "images": [data_url(encoded(picture())[:2000] + BALLAST)]},
]


@pytest.mark.skipif(sys.platform != "linux", reason="the server reports its memory on Linux only")
def test_soak(once_folder, once_model, tmp_path):
    good = [{"state": f"Ticket {n}: " + "so " * n, "questions": NOUL} for n in range(24)]
    for n in range(8):
        good[n]["images"] = [data_url(encoded(picture(64, 64, seed=n)) + BALLAST)]
    expected = [once_model.system_one(**request) for request in good]

    def act(seed):
        chance = random.Random(seed)
        number, draw = chance.randrange(len(good)), chance.random()
        if draw < 0.05:
            assert server.post(chance.choice(BAD)).status_code in (400, 422)
        elif draw < 0.2:
            with server.begin(good[number], withheld=chance.choice([0, 0, 10])):
                time.sleep(chance.random() / 10)
        else:
            assert_close(server.post(good[number]).json(), expected[number])

    memory = []
    flags = ("--tower-cache-bytes", 0, "--prefix-cache-bytes", 0)
    with Server(tmp_path, once_folder, *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        server.ready()
        for start in range(0, 4 * ROUND, ROUND):
            list(pool.map(act, range(start, start + ROUND)))
            eventually(lambda: server.metric("onepass_queued_requests") == 0)
            memory.append(server.metric("process_resident_memory_bytes") / 2**20)
        assert server.metric("onepass_queued_bytes") == server.metric("onepass_queued_tokens") == 0
        assert server.metric("onepass_requests_total", status="499") > 0
        assert "ERROR" not in server.log
    assert memory[-1] - memory[1] < 40, memory  # MiB; those two rounds sent about 270 of ballast
