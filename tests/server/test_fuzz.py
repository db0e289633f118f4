"""Seeded schemathesis: whatever the OpenAPI document allows or forbids, no 5xx and no response outside the document."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

POSTS = ["/v1/systemone", "/v1/systemone/batch", "/v1/systemone/count_tokens", "/v1/decisions"]
CONFORMANCE = [content_type_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def schema(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    schema.validate()
    return schema


@pytest.mark.parametrize("mode", GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("path", POSTS)
def test_generated_requests(schema, path, mode):
    statuses = set()

    @settings(max_examples=40, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(schema[path]["POST"].as_strategy(mode))
    def send(case):
        response = case.call()
        statuses.add(response.status_code)
        # 504 is the right answer to a generated `deadline_ms` of almost nothing.
        assert response.status_code < 500 or (response.status_code == 504 and "deadline_ms" in str(case.body))
        case.validate_response(response, checks=CONFORMANCE)

    send()
    assert (200 if mode is GenerationMode.POSITIVE else 422) in statuses


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/health", "/health/live"])
def test_reports_match_the_document(schema, path):
    assert schema[path]["GET"].Case().call_and_validate(checks=CONFORMANCE).status_code == 200
