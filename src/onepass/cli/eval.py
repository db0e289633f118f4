"""Measure a model on labelled requests, or its agreement with another model."""

import argparse
import gc
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onepass
from onepass.checkpoint import sample
from onepass.cli.options import add_model_arguments
from onepass.cli.table import printable
from onepass.errors import OnepassError
from onepass.evaluation import require_extra

if TYPE_CHECKING:
    from onepass.evaluation.metrics import Metrics
    from onepass.evaluation.outcomes import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("data", type=Path, metavar="DATA", help="JSON Lines, gzipped or not: requests with `expected`")
    parser.add_argument("--against", metavar="MODEL", help="a reference model to compare answers with")
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="write a page with plots and worst mistakes")
    parser.add_argument(
        "--error-rate", type=float, default=0.05, metavar="SHARE", help="allowed among automated answers (default 0.05)"
    )
    parser.add_argument("--no-flips", action="store_true", help="do not ask each choice again in reversed order")
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")


def run(arguments: argparse.Namespace) -> int:
    require_extra()
    _check_options(arguments)

    from onepass.evaluation.running import DataFile

    data = DataFile.check(arguments.data, labelled_only=not arguments.against)

    from onepass.checkpoint.locate import locate
    from onepass.evaluation import summary
    from onepass.evaluation.agreement import compare
    from onepass.evaluation.collecting import collect
    from onepass.evaluation.metrics import measure
    from onepass.evaluation.report import render_report

    def ask(name: str, revision: str | None, flips: bool, quantize: Any = None) -> tuple[str, list["Outcome"]]:
        with onepass.load(name, arguments.device, arguments.dtype, revision, quantize) as model:
            return model.name, collect(model, data.with_progress(printable(model.name)), flips)

    if arguments.against:
        locate(arguments.against)  # a mistaken name fails before the long work
    name, outcomes = ask(arguments.model, arguments.revision, not arguments.no_flips, arguments.quantize)
    sections, failures = measure(outcomes, arguments.error_rate), summary.list_failures(name, outcomes)
    against = None
    if arguments.against:
        gc.collect()  # one model in memory at a time
        against, reference = ask(arguments.against, None, False)
        sections["agreement"] = compare(outcomes, reference)
        failures += summary.list_failures(against, reference)

    about = {"model": name, "against": against, "error_rate": arguments.error_rate, "failures": failures}
    if arguments.json:
        print(json.dumps(summary.values(sections) | {"intervals": summary.intervals(sections)} | about, indent=2))
    else:
        print(*_lines(sections, about), sep="\n")
    if arguments.report:
        caveat = sample.CAVEAT if sample.NAME in (arguments.model, arguments.against) else None
        page = render_report(data, outcomes, sections, about | {"caveat": caveat})
        arguments.report.write_text(page, "utf-8", "backslashreplace")
    return 0


def _check_options(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.error_rate < 1:
        raise OnepassError(f"--error-rate must be between 0 and 1, such as 0.05 for 5%, not {arguments.error_rate:g}")
    if report := arguments.report:
        if report.suffix.lower() not in (".html", ".htm"):  # which also keeps it off the data and the checkpoint
            raise OnepassError(f"--report takes a file name that ends in .html, not {report}")
        if report.is_dir() or not report.parent.is_dir() or not os.access(report.parent, os.W_OK):
            raise OnepassError(f"--report cannot write {report}: it must be a file in a folder that you may write to")


def _lines(sections: Mapping[str, "Metrics"], about: Mapping[str, Any]) -> Iterator[str]:
    from onepass.evaluation import summary

    yield f"{printable(about['model'])}, with 95% intervals"
    for kind, metrics in sections.items():
        heading = f"agreement with {printable(about['against'])}" if kind == "agreement" else kind
        yield f"\n{heading}: {summary.counts(metrics)}"
        yield from (f"  {line}" for line in summary.format_columns(summary.metric_rows(metrics)))
        if "threshold" in metrics:
            yield f"  {summary.verdict(kind, metrics, about['error_rate'])}"
    yield from summary.format_failures(about["failures"])
