"""Bounds on the work in progress, in requests, bytes and tokens. Used from the event loop only."""

from typing import Self

from onepass.server.faults import Fault
from onepass.server.settings import Limits

SMALL = {"requests": 0, "bytes": 64 << 10, "tokens": 1024}  # always fits, so large requests cannot shut out short text


class Admission:
    def __init__(self, limits: Limits) -> None:
        self.limits = {
            "requests": limits.max_queued_requests,
            "bytes": limits.max_queued_bytes,
            "tokens": limits.max_queued_tokens,
        }
        self.held = dict.fromkeys(self.limits, 0)


class Ticket:
    """What one request holds, until its `with` block ends."""

    __slots__ = ("_admission", "_own")

    def __init__(self, admission: Admission) -> None:
        self._admission, self._own = admission, {"requests": 0, "bytes": 0, "tokens": 0}

    def __enter__(self) -> Self:
        self.hold("requests", 1)
        return self

    def __exit__(self, *_: object) -> None:
        for unit, amount in self._own.items():
            self._admission.held[unit] -= amount

    def hold(self, unit: str, amount: int) -> None:
        """Hold `amount` in all. Only what others hold can refuse it, so its size does not starve a large request."""
        others, limit = self._admission.held[unit] - self._own[unit], self._admission.limits[unit]
        if others >= limit and amount > SMALL[unit]:
            raise Fault(429, "overloaded", f"the queue is full, at {limit:,} {unit}; try again shortly", limit=limit)
        self._admission.held[unit], self._own[unit] = others + amount, amount
