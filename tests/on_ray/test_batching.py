"""`onepass batch --replicas` and the predictor, on a real Ray."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
from batch.tables import NOUL, read_csv, write_csv, write_tickets
from media.made import encoded, picture
from on_ray.processes import PATIENCE, assert_private, connections, running
from support import assert_close, read_records

from onepass.cli import main
from onepass.ray import Predictor


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_two_replicas_answer_as_one_process_does_though_one_is_killed(base_folder):
    class Photo(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(encoded(picture(64, 64)))

    with HTTPServer(("127.0.0.1", 0), Photo) as photos:
        url = f"http://127.0.0.1:{photos.server_port}/"
        rows = [(f"{id:05}", f"Order {id} is late", url if id == 50 else "") for id in range(100)]
        write_csv("in.csv", [("id", "text", "photo"), *rows[:-1], ("ragged",)])
        Path("questions.json").write_text(json.dumps(NOUL))
        command = ["batch", str(base_folder), "in.csv", "--questions", "questions.json", "--image-column", "photo"]
        command += ["--device", "cpu", "--dtype", "float32"]
        with running("log", "-m", "onepass", *command, "--out", "two.jsonl", "--replicas", 2) as process:
            # The replica that asks for the photo is certainly in the middle of a chunk.
            photos.socket.settimeout(PATIENCE)
            waiting, address = photos.socket.accept()
            assert_private(process)
            [replica] = {held.pid for held in connections(process) if held.laddr == address}
            psutil.Process(replica).kill()
            waiting.close()
            threading.Thread(target=photos.serve_forever, daemon=True).start()
            assert process.wait(PATIENCE) == 1, Path("log").read_text()
        assert main([*command, "--out", "one.jsonl"]) == 1
        photos.shutdown()
    written = read_records(Path("two.jsonl"))
    assert [row["id"] for row in written if row["error"]] == ["ragged"]
    assert_close(written, read_records(Path("one.jsonl")))


def test_the_predictor_works_in_map_batches_and_the_command_joins_a_cluster(base_folder, base_model):
    write_tickets(3)
    with running("log", Path(__file__).with_name("pipeline.py"), base_folder) as process:
        assert process.wait(PATIENCE) == 0, Path("log").read_text()
    texts = [row["text"] for row in read_csv("tickets.csv")]
    expected = [base_model(state=text, questions=NOUL)["answers"]["angry"]["noul"] for text in texts]
    own = sorted(json.loads(Path("own.json").read_text()), key=lambda row: row["id"])
    assert_close(own, [{"id": id, "text": texts[id], "angry.noul": expected[id], "error": None} for id in range(3)])
    assert_close([float(row["angry.noul"]) for row in read_csv("joined.csv")], expected)


def test_the_predictor_takes_each_kind_of_batch(base_folder, base_model):
    predictor = Predictor(base_folder, NOUL, image_columns=["photo"], device="cpu", dtype="float32")
    photo = picture(64, 64)
    expected = base_model(state={"n": 1}, questions=NOUL, images=[photo])["answers"]["angry"]["noul"]
    table = pa.table({"n": [1, 2], "photo": [encoded(photo), b"torn"]})
    answered = predictor(table)
    assert answered.select(["n", "photo"]) == table
    assert_close(answered["angry.noul"].to_pylist(), [expected, None])
    assert [bool(error) for error in answered["error"].to_pylist()] == [False, True]
    for batch in (table.to_pandas(), {"n": np.array([1]), "photo": photo[None]}):
        assert_close(float(predictor(batch)["angry.noul"][0]), expected)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ray-address", "auto"], "need --replicas"),
        (["--replicas", "0"], "at least 1"),
        (["--replicas", "2", "--device", "cuda:1"], "auto, cpu or cuda"),
        (["--replicas", "2", "--host", "0.0.0.0"], "Set --api-key"),
    ],
)
def test_bad_flags_are_refused_before_ray_starts(base_folder, capsys, monkeypatch, flags, cause):
    monkeypatch.delenv("ONEPASS_API_KEY", raising=False)
    assert main(["serve", str(base_folder), "--port", "0", *flags]) == 2
    assert cause in capsys.readouterr().err
