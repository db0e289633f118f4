"""Cells as JSON and as text. Parquet has dates, bytes and NaN, which JSON lacks."""

import base64
import json
import math
from decimal import Decimal
from typing import Any

import numpy as np

to_json = json.JSONEncoder(ensure_ascii=False).encode


def jsonable(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, np.ndarray | np.number | np.bool):
        return jsonable(value.tolist())
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    if isinstance(value, Decimal):
        return f"{value:f}"  # `str` writes a zero with eight places as 0E-8
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def as_text(value: Any) -> str | None:
    value = jsonable(value)
    return None if value is None else encode(value if isinstance(value, str) else to_json(value)).decode()


def encode(text: str) -> bytes:
    """JSON and file names can hold half a surrogate pair. UTF-8 cannot, so it is written as JSON escapes it."""
    return text.encode(errors="backslashreplace")
