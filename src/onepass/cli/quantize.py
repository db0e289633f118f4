"""Write an FP8, INT4 or NVFP4 package, fitted to your requests, and report how closely it follows its source."""

import argparse
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from onepass.cli.options import add_model_arguments
from onepass.errors import OnepassError
from onepass.evaluation import require_extra
from onepass.quantization.config import FORMATS, Quantization

if TYPE_CHECKING:
    from onepass.data import Row
    from onepass.evaluation.metrics import Metrics

HELD_OUT_SHARE = 5  # one row in this many, at least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, quantize=False)
    parser.add_argument("--scheme", required=True, choices=FORMATS)
    parser.add_argument(
        "--data", type=Path, help="JSON Lines of requests like those you will serve; `expected` is optional"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument(
        "--rows", type=int, default=1024, metavar="N", help="the most to calibrate on, and to hold out (default 1024)"
    )
    parser.add_argument("--group-size", type=int, choices=[32, 64, 128], help="of INT4 (default 32)")
    parser.add_argument("--round-only", action="store_true", help="skip AWQ and GPTQ: quicker, and less accurate")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    require_extra()
    fitted = arguments.scheme != "fp8" and not arguments.round_only
    calibrates = fitted or arguments.scheme == "nvfp4"
    _check_options(arguments, calibrates)
    calibration, held_out = _split(arguments.data, arguments.rows, calibrates) if arguments.data else ([], [])

    import torch

    from onepass.checkpoint import files
    from onepass.checkpoint.writing import locate_source
    from onepass.evaluation import summary
    from onepass.evaluation.agreement import compare
    from onepass.loading import choose_device, choose_dtype
    from onepass.quantization.recipe.package import Recipe, write_package

    device, out = choose_device(arguments.device), arguments.out
    source = locate_source(arguments.model, arguments.revision)
    recipe = Recipe(Quantization.published(arguments.scheme, arguments.group_size or 32), calibration, held_out, fitted)
    try:
        outcomes, reference = write_package(source, out, recipe, device, choose_dtype(arguments.dtype, device))
    except torch.OutOfMemoryError:
        raise OnepassError(f"one layer and its statistics do not fit in the free memory of {device}.") from None

    sections = {"agreement": compare(outcomes, reference)} if held_out else {}
    about = {"out": str(out), "scheme": arguments.scheme}
    about |= {"calibration_rows": len(calibration), "held_out_rows": len(held_out)}
    for field, folder in (("bytes", out), ("source_bytes", source)):
        about[field] = sum((folder / name).stat().st_size for name in files.weight_files(folder))
    if arguments.json:
        print(json.dumps(about | summary.values(sections) | {"intervals": summary.intervals(sections)}, indent=2))
    else:
        print(*_lines(about, sections.get("agreement")), sep="\n")
    return 0


def _check_options(arguments: argparse.Namespace, calibrates: bool) -> None:
    if arguments.rows < 1:
        raise OnepassError(f"--rows must be at least 1, not {arguments.rows}")
    if arguments.group_size and arguments.scheme != "int4":
        raise OnepassError(f"--group-size is for int4; {arguments.scheme} has no choice of groups")
    if calibrates and not arguments.data:
        otherwise = " Or add --round-only, which is less accurate." if arguments.scheme == "int4" else ""
        raise OnepassError(f"{arguments.scheme} is calibrated on requests. Give some with --data.{otherwise}")


def _split(path: Path, most: int, calibrates: bool) -> tuple[list["Row"], list["Row"]]:
    """Rows to calibrate on and rows to hold out, drawn from the whole file, alike on every run."""
    from onepass.evaluation.running import DataFile

    data = DataFile.check(path, labelled_only=False)
    if calibrates and data.count < HELD_OUT_SHARE:
        raise OnepassError(
            f"{path} has {data.count} rows. Calibration needs {HELD_OUT_SHARE}, and hundreds are better."
        )
    drawn = Random(0).sample(range(data.count), min(data.count, 2 * most))
    cut = min(most, data.count - data.count // HELD_OUT_SHARE) if calibrates else 0
    calibration, held_out = set(drawn[:cut]), set(drawn[cut : cut + most])
    rows = {index: row for index, row in enumerate(data) if index in calibration or index in held_out}
    return [rows[index] for index in sorted(calibration)], [rows[index] for index in sorted(held_out)]


def _lines(about: Mapping[str, Any], agreement: "Metrics | None") -> Iterator[str]:
    from onepass.evaluation import summary

    sizes = f"{about['bytes'] / 1e6:,.1f} MB of weights, from {about['source_bytes'] / 1e6:,.1f}"
    calibrated = f", calibrated on {about['calibration_rows']:,} rows" if about["calibration_rows"] else ""
    yield f"Wrote {about['out']} in {about['scheme']}{calibrated}: {sizes}."
    if agreement is None:
        yield "Give --data, or run `onepass eval --against`, to see how closely it follows its source."
        return
    yield f"\nAgreement with the source on {about['held_out_rows']:,} held-out rows: {summary.counts(agreement)}"
    yield from (f"  {line}" for line in summary.format_columns(summary.metric_rows(agreement)))
