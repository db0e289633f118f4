import re
import subprocess
import sys

from server.running import ENVIRONMENT, ROOT


def test_the_benchmark_prints_both_rates_and_their_ratio():
    command = [sys.executable, "-m", "benchmarks.batch", "--stand-in", "--rows", "100"]
    printed = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, check=True, capture_output=True, text=True).stdout
    assert re.search(r"onepass batch: [\d,]+ rows.* over 100\nready tokens: +[\d,]+ rows.*\nratio: +[\d.]+%", printed)
