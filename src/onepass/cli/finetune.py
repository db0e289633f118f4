"""Train a model on labelled requests, and write the result as a new checkpoint."""

import argparse
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from onepass.cli.options import add_model_arguments
from onepass.training.settings import METHODS, Resources, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, quantize=False)
    parser.add_argument("data", type=Path, metavar="DATA", help="JSON Lines of requests with `expected`")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")

    group = parser.add_argument_group("training", "To resume a killed run, repeat its command with these unchanged.")
    group.add_argument("--method", choices=METHODS, help="which weights learn (default %(default)s)")
    group.add_argument("--rank", type=int, metavar="N", help="of LoRA's updates (default %(default)s)")
    group.add_argument("--epochs", type=int, metavar="N", help="the best on validation is kept (default %(default)s)")
    group.add_argument("--batch-size", type=int, metavar="ROWS", help="a step, over all GPUs (default %(default)s)")
    group.add_argument("--learning-rate", type=float, metavar="RATE", help="the peak (default: by method and width)")
    held = group.add_mutually_exclusive_group()
    held.add_argument("--validation-share", type=float, metavar="SHARE", help="of DATA's rows (default %(default)s)")
    held.add_argument("--validation-data", type=Path, metavar="FILE", help="validate on these rows instead")
    group.add_argument("--keep-order", dest="shuffle_options", action="store_false", help="do not shuffle options")
    group.add_argument("--seed", type=int, metavar="N", help="(default %(default)s)")

    group = parser.add_argument_group("resources")
    group.add_argument("--pass-tokens", type=int, metavar="N", help="lower it to save memory (default %(default)s)")
    group.add_argument(
        "--no-checkpointing", dest="checkpointing", action="store_false", help="faster, with much more memory"
    )
    group.add_argument(
        "--save-seconds", type=float, metavar="S", help="between saves of progress (default %(default)s)"
    )
    parser.set_defaults(**vars(Settings()), **vars(Resources()))


def run(arguments: argparse.Namespace) -> int:
    def chosen(record: type) -> Any:
        return record(**{field.name: getattr(arguments, field.name) for field in fields(record)})

    settings, resources = chosen(Settings), chosen(Resources)

    from onepass.checkpoint.writing import locate_source
    from onepass.training.finetune import finetune

    source = locate_source(arguments.model, arguments.revision)
    if summary := finetune(source, arguments.data, arguments.out, settings, resources, arguments.validation_data):
        print(json.dumps(summary) if arguments.json else _describe(summary))
    return 0


def _describe(summary: dict[str, Any]) -> str:
    losses, kept = summary["validation_losses"], summary["kept_epoch"]
    lines = [
        "Trained {trained_parameters:,} parameters on {training_rows:,} rows in {steps:,} steps.".format(**summary)
    ]
    if losses:
        lines.append(f"\nepoch  loss on {summary['validation_rows']:,} validation rows")
        lines += [f"{epoch:5}  {loss:.4f}{'  kept' * (epoch == kept)}" for epoch, loss in enumerate(losses)]
        if losses[kept] >= losses[0]:
            lines.append("No epoch beat the model that training started from (epoch 0).")
    lines.append(f"\nWrote {summary['out']}. Measure it with `onepass eval`, and refit it with `onepass calibrate`.")
    return "\n".join(lines)
