"""Labelled requests, read from JSON Lines. docs/evaluation.md describes the format."""

from onepass.data.rows import Row, read_rows
from onepass.data.targets import BoxTarget, DecisionTarget, Edges, Target, TrackTarget

__all__ = ["BoxTarget", "DecisionTarget", "Edges", "Row", "Target", "TrackTarget", "read_rows"]
