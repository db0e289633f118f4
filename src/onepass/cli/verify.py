"""Check every file's hash, and the tuned path against the plain one on this device."""

import argparse
import json
import warnings

from onepass.cli.options import add_model_arguments, load_model
from onepass.errors import CheckpointError

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the checks as JSON")


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if a check failed."""
    checks = {"files": _check_files(arguments)}
    if checks["files"][0] != FAILED:
        checks |= _check_model(arguments)
    if arguments.json:
        print(json.dumps({name: {"status": status, "detail": detail} for name, (status, detail) in checks.items()}))
    else:
        for name, (status, detail) in checks.items():
            print(f"{name:10}  {status:7}  {detail}")
    return int(any(status == FAILED for status, _ in checks.values()))


def _check_files(arguments: argparse.Namespace) -> tuple[str, str]:
    from onepass.checkpoint.locate import locate
    from onepass.checkpoint.manifest import Manifest

    folder = locate(arguments.model, arguments.revision)
    try:
        if manifest := Manifest.read(folder):
            return PASSED, f"{len(manifest.check(folder, hash_all=True))} files have the manifest's SHA-256"
    except CheckpointError as error:
        return FAILED, str(error)
    return SKIPPED, "the checkpoint has no manifest to compare with"


def _check_model(arguments: argparse.Namespace) -> dict[str, tuple[str, str]]:
    from onepass.engine.tuning import TunedPathWarning

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TunedPathWarning)
        model = load_model(arguments)
    was_tuned = model.tuned
    with model:
        question = {"type": "noul", "instructions": "Did the backup complete?"}
        answer = model.system_one(state="The backup completed.", questions={"q": question})["answers"]["q"]
    where = f"on {model.device} in {str(model.dtype).removeprefix('torch.')}"
    if faults := [str(warning.message) for warning in caught if warning.category is TunedPathWarning]:
        tuned = FAILED, faults[0]
    elif was_tuned:
        tuned = PASSED, "relative gaps: " + ", ".join(f"{name} {gap:.4f}" for name, gap in model.self_check.items())
    else:
        tuned = SKIPPED, f"only the plain path runs {where}"
    answered = (FAILED, answer["message"]) if "error" in answer else (PASSED, f"a question was answered {where}")
    return {"model": answered, "tuned_path": tuned}
