"""What the server says about itself: its health, and its model's card."""

from dataclasses import asdict

from starlette.responses import Response

from onepass.request.questions import DECISION_TYPES
from onepass.server.exchange import json_response
from onepass.server.service import Service


def health(service: Service) -> Response:
    status, failure = service.status, service.failure
    content = {"status": status, "reason": failure and str(failure), "model": service.model and service.model.name}
    return json_response(content, 200 if status == "ready" else 503)


def liveness(service: Service) -> Response:
    return health(service) if service.failure else json_response({"status": "alive"})


def models(service: Service) -> Response:
    """`models` is System One's list, and `data` is OpenAI's."""
    model = service.ready_model()
    limits = {
        "max_length": model.planner.limit,
        "max_length_long_context": model.planner.long_limit,
        **asdict(service.settings.limits),
    }
    description = f"{model.name}, served by onepass"
    card = {
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "onepass",
        "aliases": service.names[1:],
        "question_types": [*DECISION_TYPES, *model.config.decision.question_types],
        "modalities": ["text", "image", "video"] if model.config.vision else ["text"],
        "limits": limits,
    }
    listed = [
        {"name": name, "description": description, "release_date": str(service.started)} for name in service.names
    ]
    return json_response({"object": "list", "models": listed, "data": [card], "limits": limits})
