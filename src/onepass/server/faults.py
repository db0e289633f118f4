"""Refusals. One body serves every client: `detail` is System One's form, and `error` is OpenAI's and vllm-srun's."""

from collections.abc import Sequence
from typing import Any

from onepass.errors import RequestError

Location = Sequence[str | int]  # a path into the body

_QUESTION_STATUSES = {"invalid_question": 422, "invalid_model_output": 500}
_TOO_LONG = ("question_tokens", "request_tokens", "video_tokens")


class Fault(Exception):
    def __init__(self, status: int, code: str, message: str, location: Location = (), **facts: Any) -> None:
        super().__init__(message)
        self.status, self.code, self.location, self.facts = status, code, location, facts

    def body(self) -> dict[str, Any]:
        kind = "max_tokens_exceeded" if self.facts.get("reason") in _TOO_LONG else self.code
        shared = {"message": str(self), "code": self.code, **self.facts}
        detail: object = {"error_type": kind, **shared}
        if self.status == 422:
            detail = [{"loc": ["body", *self.location], "msg": str(self), "type": self.facts.get("reason", kind)}]
        return {"detail": detail, "error": {"type": kind, "param": spell(self.location) or None, **shared}}


def spell(location: Location) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in location).removeprefix(".")


def invalid(location: Location, rule: str) -> Fault:
    """A field of the wrong shape."""
    return Fault(422, "invalid_request", f"{spell(location) or 'the body'} {rule}", location)


def malformed(message: str, reason: str, location: Location = ()) -> Fault:
    return Fault(400, "invalid_request", message, location, reason=reason)


def too_large(message: str, limit: int) -> Fault:
    return Fault(413, "request_too_large", message, limit=limit)


def _of_request(error: RequestError) -> Fault:
    if error.reason == "out_of_memory":
        return Fault(413, "request_too_large", str(error), reason=error.reason)
    return malformed(str(error), error.reason)


def located(error: RequestError | Fault, location: Location) -> Fault:
    """The fault of the request at `location`, which is not empty in a batch."""
    fault = error if isinstance(error, Fault) else _of_request(error)
    message = f"{spell(location)}: {fault}" if location else str(fault)
    return Fault(fault.status, fault.code, message, (*location, *fault.location), **fault.facts)


def of_question(name: str, error: str, reason: str, message: str) -> Fault:
    return Fault(
        _QUESTION_STATUSES.get(error, 400), "question_failed", f"question {name!r:.80}: {message}", ("questions", name),
        question=name, question_error=error, reason=reason,
    )  # fmt: skip
