"""Helpers that several test files share."""

import json

import pytest

QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who takes it?", "criteria": {"billing": "Refunds", "other": None}},
    "angry": {"type": "noul", "instructions": "Is the writer angry?"},
    "urgency": {"type": "score", "instructions": "How soon?", "criteria": ["Next week", "Today", "Now"]},
}


def read_records(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n") if line]


def assert_close(actual, expected, tolerance=1e-5):
    """The same structure and key order, with floats within `tolerance`."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        for left, right in zip(actual, expected, strict=True):
            assert_close(left, right, tolerance)
    else:
        assert actual == (pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected)
