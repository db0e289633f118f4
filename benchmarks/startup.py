"""From launching `onepass ask` to its answer, with Triton's cache empty and warm.

python -m benchmarks.startup d3-edge. The weights were just written, so they are read from the file cache.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import measure, shapes


def seconds(*command: str, **environment: str) -> float:
    """Until its first line, as leaving the process is no part of the wait."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-u", *command], stdout=subprocess.PIPE, env=os.environ | environment
    ) as run:
        run.stdout.readline()
        elapsed = time.perf_counter() - start
        run.stdout.read()
    if run.returncode:
        raise SystemExit(f"{' '.join(command)} ended with status {run.returncode}")
    return elapsed


def main() -> None:
    arguments = shapes.make_parser(__doc__).parse_args()
    print(measure.machine(arguments.device))
    for shape in arguments.shapes:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
            shapes.write(Path(folder), shape, arguments)
            ask = "-m", "onepass", "ask", folder, "--device", str(arguments.device), "--state", "Hi", "--noul", "Angry?"
            times = {name: seconds(*ask, TRITON_CACHE_DIR=cache) for name in ("empty cache", "warm")}
        times["of which importing PyTorch"] = seconds("-c", "import torch; print()")
        print(f"{shape}, s:", *(f"{name} {value:.1f}" for name, value in times.items()), sep="  ", flush=True)


if __name__ == "__main__":
    main()
