"""The report: one HTML page that loads nothing and runs nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from onepass.evaluation import summary
from onepass.evaluation.confidence import coverage, reliability
from onepass.evaluation.metrics import Claims, Metrics, by_type, confidence_and_correctness
from onepass.evaluation.mistakes import worst_mistakes
from onepass.evaluation.outcomes import Outcome
from onepass.evaluation.running import DataFile

CURVE_POINTS = 200
ERROR_AXES = (0.02, 0.04, 0.1, 0.2, 0.4, 1.0)  # the tops that the coverage plot chooses from


def render_report(
    data: DataFile, outcomes: Sequence[Outcome], sections: Mapping[str, Metrics], about: Mapping[str, Any]
) -> str:
    """`about` has the `model`, `against`, `error_rate` and `failures` of the JSON output, and a `caveat` or None."""
    plots = {kind: _plots(group, about["error_rate"]) for kind, group in by_type(outcomes).items()}
    environment = Environment(
        loader=PackageLoader("onepass.evaluation", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template("report.html").render(
        about, data=data, sections=sections, plots=plots, mistakes=worst_mistakes(outcomes, data), summary=summary
    )


def _plots(group: Sequence[Any], error_rate: float) -> dict[str, Any]:
    claims = Claims.of(group)
    if not len(claims.stated):
        return {}
    sizes, claimed, observed = reliability(claims.stated, claims.credit)
    plots: dict[str, Any] = {"bins": list(zip(claimed, observed, sizes, np.sqrt(sizes / sizes.max()), strict=True))}
    if group[0].type != "track":
        shares, errors = coverage(*confidence_and_correctness(group))
        # Evenly along the axis, which also steps over the noise of the first few answers.
        shown = np.unique(np.searchsorted(shares, np.linspace(0, shares[-1], CURVE_POINTS + 1)[1:]))
        plots["curve"] = list(zip(shares[shown], errors[shown], strict=True))
        plots["top"] = next(top for top in ERROR_AXES if top >= max(errors[shown].max(), error_rate))
    return plots
