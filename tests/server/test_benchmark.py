import gzip
import json
import subprocess
import sys

import pytest
from server.running import ENVIRONMENT, REQUEST, ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the benchmark forks its clients")


def benchmark(*flags):
    command = [sys.executable, "-m", "benchmarks.serving", "--clients", "2", *flags]
    return subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)


def test_the_stand_in_answers_every_kind():
    result = benchmark("--stand-in", "--scenarios", "no-clips", "--seconds", "0.5")
    assert result.returncode == 0, result.stdout + result.stderr
    assert " 0 failed" in result.stdout


def test_failures_are_counted(server, tmp_path):
    path = tmp_path / "requests.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, [REQUEST, {"state": ""}, REQUEST])).encode()))
    result = benchmark("--url", server.url, "--requests", path)
    assert result.returncode == 1
    assert "3 sent, 1 failed" in result.stdout
