"""Metrics and failures as JSON, and in words for the terminal and the report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from onepass.cli.table import printable
from onepass.evaluation.intervals import Estimate
from onepass.evaluation.metrics import Metrics
from onepass.evaluation.outcomes import Outcome

FAILURES_SHOWN = 10
TITLES = {
    "accuracy_at_75": "Accuracy at IoU 0.75",
    "at_time_accuracy": "At-time accuracy",
    "auroc": "AUROC",
    "automated_error": "Error among those",
    "automated_share": "Share to automate",
    "box_iou": "Box IoU",
    "confidence_auroc": "Confidence AUROC",
    "ece": "ECE",
    "flip_rate": "Flips when reversed",
    "macro_f1": "Macro F1",
    "mean_iou": "Mean IoU",
    "presence_f1": "Presence F1",
    "success_auc": "Success AUC",
    "top_answer": "Same top answer",
}
COUNTS = ("questions", "moments", "failed")


def values(sections: Mapping[str, Metrics]) -> dict[str, Any]:
    return {kind: {name: metric.value for name, metric in metrics.items()} for kind, metrics in sections.items()}


def intervals(sections: Mapping[str, Metrics]) -> dict[str, Any]:
    return {kind: {name: m.interval for name, m in metrics.items() if m.interval} for kind, metrics in sections.items()}


def list_failures(model: str, outcomes: Iterable[Outcome]) -> list[dict[str, Any]]:
    return [{"model": model, "line": o.line, "question": o.name, "message": o.failure} for o in outcomes if o.failure]


def counts(metrics: Metrics) -> str:
    counted = [(metrics[name].value, name) for name in COUNTS if name in metrics]
    return ", ".join(f"{count:,} {name.removesuffix('s') if count == 1 else name}" for count, name in counted)


def metric_rows(metrics: Metrics) -> list[tuple[str, str, str]]:
    """Title, value and interval."""
    return [(title(name), *_cells(name, metric)) for name, metric in metrics.items() if name not in COUNTS]


def verdict(kind: str, metrics: Metrics, error_rate: float) -> str:
    """What can be automated, in a sentence."""
    goal, threshold = f"an error rate of at most {100 * error_rate:g}%", metrics["threshold"].value
    if threshold is None:
        return f"No threshold is shown to give {goal}: there are too many errors, or too few requests to tell."
    measure = "max(noul, 1 - noul)" if kind == "noul" else "confidence"
    return f"For {goal}, accept answers with {measure} >= {threshold}: {metrics['automated_share'].value:.0%} of all."


def title(name: str) -> str:
    return TITLES.get(name) or name.replace("_", " ").capitalize().replace("Kl ", "KL ")


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1e}" if 0 < value < 0.001 else f"{value:.3f}"


def _cells(name: str, metric: Estimate) -> tuple[str, str]:
    if name == "threshold" and metric.value is not None:  # rounded, it would accept other answers than were measured
        return str(metric.value), ""
    return number(metric.value), " to ".join(map(number, metric.interval or ()))


def format_columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def format_failures(failures: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if failures:
        yield ""
    for failure in failures[:FAILURES_SHOWN]:
        yield printable("{model} failed line {line}, question {question!r}: {message}".format_map(failure))
    if len(failures) > FAILURES_SHOWN:
        yield f"and {len(failures) - FAILURES_SHOWN:,} more; --json has them all"
