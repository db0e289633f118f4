"""Other people's clients and checkers, against real server processes."""

import subprocess
import sys
from pathlib import Path

import httpx2
import openai
import pytest
import typesafe_sdk as sdk
from server.running import KEY, MAX_LENGTH, NOUL, PHOTO, REQUEST, Server, data_url
from support import QUESTIONS, assert_close

PREDICATE = {"type": "predicate", "instructions": "Is it so?"}


@pytest.fixture
def decide(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield lambda given, *questions: client.decisions.create(model="default", input=given, questions=questions)


def test_typesafe_sdk_with_an_image_and_compression(server, once_model):
    sent = []
    http = httpx2.Client(event_hooks={"request": [lambda request: sent.append(request.headers)]})
    state = "I was charged twice. " * 60
    with sdk.TypeSafeClient(base_url=server.url, api_key="none", http_client=http) as client:
        text = client.system_one(state, QUESTIONS)
        photo = client.system_one(sdk.Image(PHOTO), {"cat": sdk.Box(instructions="The cat")})
        assert "jev-latest" in [model.name for model in client.models.list().models]
    assert [headers["content-encoding"] for headers in sent[:2]] == ["zstd", "zstd"]
    assert sent[1]["content-type"].startswith("multipart/form-data")
    assert text.request_id.startswith("req_")

    expected = once_model.system_one(state=state, questions=QUESTIONS)["answers"]
    assert_close(text.choices["team"].probabilities, expected["team"]["probabilities"])
    assert_close(text.scores["urgency"].score, expected["urgency"]["score"])
    box = {"cat": {"type": "box", "instructions": "The cat"}}
    expected = once_model.system_one(state="@", questions=box, assets={"@": PHOTO})["answers"]
    assert_close(photo.boxes["cat"].box.left, expected["cat"]["box"]["left"])


def test_typesafe_sdk_reads_the_errors(keyed):
    with (
        sdk.TypeSafeClient(base_url=keyed.url, api_key="wrong") as client,
        pytest.raises(sdk.TypeSafeAuthenticationError, match="the API key is wrong"),
    ):
        client.system_one("Text", NOUL)
    with sdk.TypeSafeClient(base_url=keyed.url, api_key=KEY) as client:
        with pytest.raises(sdk.TypeSafeBadRequestError, match="maximum context length"):
            client.system_one("x" * MAX_LENGTH, NOUL)
        with pytest.raises(sdk.TypeSafeUnprocessableEntityError, match="does not answer box questions"):
            client.system_one("Text", {"cat": sdk.Box(instructions="The cat")})


def test_openai_answers(decide, once_model):
    choices = [{"value": "billing", "description": "Refunds"}, {"value": "other"}]
    levels = [{"label": label} for label in QUESTIONS["urgency"]["criteria"]]
    decision = decide(
        REQUEST["state"],
        {"type": "choice", "name": "team", "instructions": "Who takes it?", "choices": choices},
        {"type": "predicate", "instructions": "Is the writer angry?"},
        {"type": "score", "name": "team", "instructions": "How soon?", "levels": levels},
    )
    openai.types.Decision.model_validate(decision.to_dict())
    expected = once_model.system_one(**REQUEST)
    team, angry, urgency = decision.answers
    assert [answer.name for answer in decision.answers] == ["team", None, "team"]
    assert_close({p.value: p.probability for p in team.probabilities}, expected["answers"]["team"]["probabilities"])
    assert_close(angry.probability, expected["answers"]["angry"]["noul"])
    assert_close(urgency.score, expected["answers"]["urgency"]["score"])
    assert [(p.value, p.label) for p in urgency.probabilities] == [(0, "Next week"), (1, "Today"), (2, "Now")]
    assert decision.usage.total_tokens == expected["usage"]["input_tokens"]
    assert decision._request_id.startswith("req_")


def test_openai_choices_keep_their_types(decide):
    values = [True, "true", False]
    [answer] = decide(
        "Text", {"type": "choice", "instructions": "?", "choices": [{"value": v} for v in values]}
    ).answers
    assert [share.value for share in answer.probabilities] == values
    assert answer.choice == max(answer.probabilities, key=lambda share: share.probability).value


def test_openai_conversation(decide, once_model):
    parts = [{"type": "input_text", "text": "Look"}, {"type": "input_image", "image_url": data_url(PHOTO)}]
    given = [
        {"role": "user", "content": parts},
        {"type": "function_call", "call_id": "1", "name": "find", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "None"},
        {"role": "user", "content": [{"type": "input_json", "data": {"n": 1}}]},
    ]
    state = [
        {"role": "user", "content": "Look\n@"},
        {"role": "assistant", "tool": "find", "input": "{}"},
        {"role": "tool", "tool": "find", "content": "None"},
        {"role": "user", "content": {"n": 1}},
    ]
    for items, same in ((given, state), (given[:1], "Look\n@")):
        expected = once_model.system_one(state=same, questions=NOUL, assets={"@": PHOTO})["answers"]["q"]["noul"]
        assert_close(decide(items, PREDICATE).answers[0].probability, expected)


def test_openai_errors(decide):
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        decide("x" * MAX_LENGTH, PREDICATE)
    with pytest.raises(openai.UnprocessableEntityError, match="distinct values") as caught:
        decide("Text", {"type": "choice", "instructions": "?", "choices": [{"value": "a"}] * 2})
    assert caught.value.param == "questions[0].choices"
    with pytest.raises(openai.UnprocessableEntityError, match="matches no earlier call"):
        decide([{"type": "function_call_output", "call_id": "1", "output": ""}], PREDICATE)


@pytest.mark.parametrize("key", [None, KEY])
def test_jevcompat(base_folder, tmp_path, key):
    with Server(tmp_path, base_folder, "--max-length", 32768, key=key) as server:
        command = [
            Path(sys.executable).with_name("jevcompat"),
            "test",
            server.ready().url,
            *(["--key", key] if key else []),
        ]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
