"""Every error that onepass raises on purpose."""


class OnepassError(ValueError):
    """Something the caller gave cannot be used. The message names it and the cause."""


class CheckpointError(OnepassError):
    """A checkpoint is missing, unreachable, damaged or of a kind that onepass does not run."""


class RequestError(OnepassError):
    """A fault of a whole request. `reason` is a stable code for programs."""

    def __init__(self, message: str, reason: str = "input_malformed") -> None:
        super().__init__(message)
        self.reason = reason


class QuestionError(OnepassError):
    """A fault of one question. It takes the place of that question's answer; the others still run."""

    def __init__(self, message: str, reason: str = "question_malformed", error: str = "invalid_question") -> None:
        super().__init__(message)
        self.reason = reason
        self.error = error


class EngineError(RuntimeError):
    """The model cannot answer, through no fault of the request: it was closed, or its device failed."""
