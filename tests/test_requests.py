"""What is refused, with what message, and what the rest of the request still gets."""

import json
import re
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import QUESTIONS, assert_close

import onepass
from onepass.answers.decisions import answer_decision
from onepass.checkpoint.synthetic import READ_ONCE, write_random_checkpoint
from onepass.prompt import planner
from onepass.request.questions import Decision
from onepass.request.text import References, split_images

GOOD = QUESTIONS["angry"]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"questions": {}}, "at least one"),
        ({"questions": [GOOD]}, "questions must map"),
        ({"questions": {"": GOOD}}, "non-empty string"),
        ({"state": float("nan")}, "state is not strict JSON"),
        ({"state": {"when": object()}}, "state is not strict JSON"),
        ({"state": "\ud83d"}, "state holds an unpaired surrogate"),
        ({"state": "x" * 17_000_000}, "maximum context length"),
        ({"images": "photo.png"}, "images must be a list"),
        ({"images": [b"not a picture"]}, r"images\[0\]"),
        ({"assets": {" ": b""}}, "non-blank"),
        ({"assets": {"x" * 1025: b""}}, "1,024 bytes"),
        ({"assets": {"PIC": b""}, "state": "PIC"}, r'assets\["PIC"\]'),
        ({"assets": {"e": b""}, "state": "e" * 5000}, "state refers to assets over 4,096 times"),
        ({"long_context": "yes"}, "long_context must be true or false"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_of_the_request_raise_before_any_compute(once_model, fields, message):
    passes = once_model.scheduler.passes
    with pytest.raises(onepass.RequestError, match=message):
        once_model.system_one(**{"state": "Hi", "questions": {"q": GOOD}} | fields)
    assert once_model.scheduler.passes == passes


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ("Is it?", "must be an object"),
        ({"type": ["noul"]}, "`type` must be one of"),
        ({"type": "choice", "criteria": dict.fromkeys(map(str, range(256)))}, "1 to 255"),
        ({"type": "choice", "criteria": {"a": float("inf")}}, "criteria is not strict JSON"),
        ({"type": "noul", "instructions": "\udc00"}, "instructions holds an unpaired surrogate"),
        ({"type": "noul", "criteria": {"True": "x"}}, '"false" and "true"'),
        ({"type": "score", "criteria": ["1", 1]}, "distinct"),
        ({"type": "box", "instructions": "it"}, "vllm-sr/d3-turbo"),
    ],
)
def test_a_bad_question_fails_alone(base_model, question, message):
    answers = base_model.system_one(state="Hi", questions={"bad": question, "good": GOOD})["answers"]
    assert answers["bad"]["error"] == "invalid_question"
    assert message in answers["bad"]["message"]
    assert answers["good"] == base_model.system_one(state="Hi", questions={"good": GOOD})["answers"]["good"]


@given(
    state=json_values,
    question=st.fixed_dictionaries(
        {"type": st.sampled_from(["choice", "noul", "score", "box", "track"]) | json_values},
        optional=dict.fromkeys(["instructions", "criteria", "at", "rate"], json_values),
    ),
)
def test_any_json_is_planned_or_refused(once_model, state, question):
    try:
        plan = once_model.plan({"state": state, "questions": {"q": question}, "assets": {"a": b""}})
    except onepass.RequestError:
        return
    assert bool(plan.errors) != bool(plan.trees)


@given(json_values)
def test_text_without_a_reference_is_shown_as_json(value):
    try:
        expected = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        return
    assert split_images(References(["<absent>"]).mark(value, "field")) == ([], [expected])


def test_a_quoted_reference_keeps_the_quotes_around_it():
    marked = References(["@a"]).mark(['"@a"', "@a", "\\@a"], "field")
    assert split_images(marked) == (["@a"] * 3, ['["\\"', '\\"", ', ', "\\\\', '"]'])


def test_255_questions_and_255_options(once_model):
    questions = {str(i): {"type": "noul", "instructions": f"Is it {i}?"} for i in range(254)}
    questions["wide"] = {"type": "choice", "criteria": dict.fromkeys(map(str, range(255)))}
    answers = once_model.system_one(state="It is 7.", questions=questions)["answers"]
    assert sum(answers["wide"]["probabilities"].values()) == pytest.approx(1, abs=1e-12)
    assert_close(
        answers["200"], once_model.system_one(state="It is 7.", questions={"q": questions["200"]})["answers"]["q"]
    )


def test_counting_stops_far_past_the_limit(base_model):
    answer = base_model.system_one(state="word " * 1_000_000, questions={"q": GOOD})["answers"]["q"]
    assert re.match(r"the prompt has at least \d{6} tokens and the maximum context length is 262144", answer["message"])


def test_too_many_prompts_are_refused(once_model, monkeypatch):
    monkeypatch.setattr(planner, "MAX_PROMPTS", 2)
    with pytest.raises(onepass.RequestError, match="over 2 prompts"):
        once_model.system_one(state="Hi", questions=QUESTIONS)


def test_long_context_lifts_the_validated_length(tmp_path):
    with onepass.load(
        write_random_checkpoint(tmp_path, **READ_ONCE, validated_length=400, max_length=600), "cpu"
    ) as model:

        def ask(length, **options):
            return model.system_one(state="x" * length, questions={"q": GOOD}, **options)["answers"]["q"]

        assert ask(200)["error"] == "max_length_exceeded"
        assert "maximum context length is 400; long_context raises it to 600" in ask(200)["message"]
        assert "noul" in ask(200, long_context=True)
        assert ask(400, long_context=True)["reason"] == "question_tokens"


@pytest.mark.parametrize("family", ["base_model", "once_model"])
def test_permutation_average_is_the_mean_of_both_orders(request, family):
    def probabilities(options, **flags):
        questions = {"q": {"type": "choice", "criteria": dict.fromkeys(options)}}
        response = request.getfixturevalue(family).system_one(state="Hi", questions=questions, **flags)
        return response["answers"]["q"]["probabilities"]

    forward, backward = probabilities("abc"), probabilities("cba")
    assert_close(probabilities("abc", permutation_average=True), {k: (forward[k] + backward[k]) / 2 for k in "abc"})


def test_permutation_average_is_refused_where_the_header_lists_the_options(tmp_path):
    folder = write_random_checkpoint(tmp_path, **READ_ONCE, prompt_layout="header-v1")
    with onepass.load(folder, "cpu") as model, pytest.raises(onepass.RequestError, match="permutation_average"):
        model.system_one(state="Hi", questions=QUESTIONS, permutation_average=True)


@pytest.mark.parametrize(
    ("kind", "logits", "confidence"),
    [("choice", [-0.127833372, -2.120263536], 0.76), ("score", [-99, -0.051293294, -2.995732274], 0.925)],
)
def test_confidence_has_the_standard_s_examples(kind, logits, confidence):
    labels = list("abc"[: len(logits)])
    answer = answer_decision(Decision(kind, "", labels, labels), [logits], 1.0, "system-one")
    assert answer["confidence"] == pytest.approx(confidence)


def test_legend_echoes_content_and_spells_the_rest(base_model):
    question = {"type": "score", "criteria": ["low", {"b": 1, "a": 2}, [1], 3, None]}
    legend = base_model.system_one(state="Hi", questions={"q": question})["answers"]["q"]["legend"]
    assert list(legend.values()) == ["low", {"b": 1, "a": 2}, [1], "3", "null"]


def test_output_that_is_not_finite_is_an_error(base_model):
    with mock.patch.object(
        base_model.engine.network.readout, "forward", lambda x: x.new_full((len(x), 255), float("nan"))
    ):
        answer = base_model.system_one(state="Hi", questions={"q": GOOD})["answers"]["q"]
    assert answer["error"] == "invalid_model_output"
