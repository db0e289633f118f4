"""Measuring and calibrating a model on labelled rows. docs/evaluation.md defines every figure."""

from importlib.util import find_spec

from onepass.errors import OnepassError

EXTRA_MODULES = ("jinja2", "scipy", "sklearn", "tqdm")


def require_extra() -> None:
    if missing := [module for module in EXTRA_MODULES if find_spec(module) is None]:
        raise OnepassError(f"this command needs {', '.join(missing)}. Run: pip install 'onepass[eval]'")
