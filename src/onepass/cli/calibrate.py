"""Fit temperatures and box confidence on labelled requests, and write the calibrated checkpoint."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from onepass.cli.options import add_model_arguments, load_model
from onepass.cli.table import printable
from onepass.evaluation import require_extra

if TYPE_CHECKING:
    from onepass.evaluation.calibration import Calibration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("data", type=Path, metavar="DATA", help="JSON Lines, gzipped or not: requests with `expected`")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    require_extra()

    from onepass.evaluation.running import DataFile

    data = DataFile.check(arguments.data)

    from onepass.checkpoint import files
    from onepass.checkpoint.writing import check_destination, locate_source, write_checkpoint
    from onepass.evaluation import summary
    from onepass.evaluation.calibration import calibrate

    source = locate_source(arguments.model, arguments.revision)
    check_destination(source, arguments.out)
    with load_model(arguments) as model:
        fields = json.loads((source / files.DECISION_CONFIG).read_bytes())
        result = calibrate(model, data.with_progress(printable(model.name)), fields)
    write_checkpoint(source, arguments.out, decision=result.changes)

    failures = summary.list_failures(model.name, result.failed)
    if arguments.json:
        figures = {"before": summary.values(result.before), "after": summary.values(result.after)}
        print(json.dumps(figures | {"changes": result.changes, "notes": result.notes, "failures": failures}, indent=2))
    else:
        print(*_lines(result), f"Wrote {arguments.out}", *summary.format_failures(failures), sep="\n")
    return 0


def _lines(result: "Calibration") -> Iterator[str]:
    from onepass.evaluation import summary

    rows = [("", "On held-out rows", "Before", "After")]
    for kind, metrics in result.before.items():
        for name, metric in metrics.items():
            before, after = summary.number(metric.value), summary.number(result.after[kind][name].value)
            rows.append((kind, summary.title(name), before, after))
    yield from summary.format_columns(rows)
    yield ""
    yield from result.notes
    yield from (f"{field}: {json.dumps(value)}" for field, value in result.changes.items() if field != "systemone")
