"""A user's script: its own `map_batches`, then `onepass batch` joining the same Ray."""

import json
import subprocess
import sys
from pathlib import Path

from onepass.ray import Predictor
from onepass.ray.cluster import connect

model, questions = sys.argv[1], json.loads(Path("questions.json").read_text())
with connect(None, 1, "cpu", None):
    import ray

    options = {"model": model, "questions": questions, "state_column": "text", "device": "cpu", "dtype": "float32"}
    rows = ray.data.from_items([{"id": id, "text": f"Order {id:05} is late"} for id in range(3)])
    pool = ray.data.ActorPoolStrategy(size=1)
    answered = rows.map_batches(Predictor, fn_constructor_kwargs=options, batch_size=2, compute=pool)
    Path("own.json").write_text(json.dumps(answered.take_all()))

    command = [sys.executable, "-m", "onepass", "batch", model, "tickets.csv", "--questions", "questions.json"]
    command += ["--state-column", "text", "--out", "joined.csv", "--dtype", "float32", "--workers", "1"]
    subprocess.run([*command, "--replicas", "1", "--ray-address", ray.get_runtime_context().gcs_address], check=True)
