"""From logits to the response."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onepass.answers.boxes import answer_locations
from onepass.answers.decisions import Confidence, answer_decision
from onepass.checkpoint.config import DecisionConfig
from onepass.errors import QuestionError
from onepass.prompt.planner import Asked, Plan
from onepass.prompt.tokens import Segment
from onepass.request.questions import Decision

Response = dict[str, Any]


def respond(
    plan: Plan, logits: Mapping[Segment, np.ndarray], config: DecisionConfig, confidence: Confidence, model_name: str
) -> Response:
    """`logits` holds [readouts, 255] for each branch of the plan."""
    temperature = config.temperature_for(plan.request.decisions)
    answers: dict[str, Any] = {}
    locations: dict[str, Asked] = {}
    for name, asked in plan.questions.items():
        answers[name] = None  # keeps the request's order
        if isinstance(asked, QuestionError):
            answers[name] = _failure(asked, plan.request.types[name], config)
        elif isinstance(asked.question, Decision):
            rows = [logits[branch][0, : len(asked.question.options)].tolist() for branch in asked.branches]
            answers[name] = answer_decision(asked.question, rows, temperature, confidence)
        else:
            locations[name] = asked
    if locations:
        answers.update(answer_locations(locations, logits, config))
    for name, answer in answers.items():
        if answer is None:
            fault = QuestionError("the model gave a value that is not finite", "model_output", "invalid_model_output")
            answers[name] = _failure(fault, plan.request.types[name], config)
    return {"model": model_name, "answers": answers, "usage": {"input_tokens": plan.input_tokens, "output_tokens": 0}}


def _failure(error: QuestionError, kind: object, config: DecisionConfig) -> dict[str, Any]:
    answer = {"type": kind, "error": error.error, "message": str(error)}
    return answer | {"reason": error.reason} if config.reads_once else answer  # the base family's format has no reason
