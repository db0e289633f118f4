"""Answering whole files. docs/batch.md is the manual.

A chunk of rows flows through: sources (file to rows) -> asking (rows to requests) -> the model -> formats (answers to
bytes) -> journal (bytes to a file that survives a kill). `task` joins the steps that any process can do, and `running`
spreads the chunks over threads and `workers`.
"""

from importlib.util import find_spec

from onepass.errors import OnepassError

EXTRA_MODULES = ("filelock", "pyarrow", "yaml")


def require_extra() -> None:
    if missing := [module for module in EXTRA_MODULES if find_spec(module) is None]:
        raise OnepassError(f"this command needs {', '.join(missing)}. Run: pip install 'onepass[batch]'")
