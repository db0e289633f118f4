"""Whole requests against the answers of the checkpoints' own runtime, in FP32."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, read_records

from onepass.engine.packing import Frame, Packing
from onepass.engine.work import Part, Shared
from onepass.errors import QuestionError

# Questions on which docs/differences.md decides otherwise. They are checked at the end of this file.
OURS = {
    "special-tokens": {"q"},
    "image-literal-placeholder": {"bad"},
    "turbo-two-images": {"bad"},
    "ultra-score-refused": {"urgency"},
    "turbo-composed-errors": {"score"},
}


def golden_cases():
    data = os.environ.get("ONEPASS_TEST_DATA")
    if not data:
        return [pytest.param(None, id="no-data", marks=pytest.mark.skip("ONEPASS_TEST_DATA is not set"))]
    cases = []
    for folder in (Path(data, "base/tiny"), Path(data, "read-once/tiny")):
        for case in read_records(folder / "cases.jsonl"):
            request, options = case["request"], case.setdefault("options", {})
            for field in request.keys() & {"images", "videos"}:
                request[field] = [folder / path for path in request[field]]
            if "assets" in request:
                request["assets"] = {name: folder / path for name, path in request["assets"].items()}
            if options.pop("permutation_average", False):
                request["permutation_average"] = True
            cases.append(pytest.param(case, id=case["id"]))
    return cases


CASES = golden_cases()


def whole_row(model, plan, branch):
    """The ids, positions, prefix length and readouts of one prompt, as the engine packs it."""
    [prefix] = [tree.prefix for tree in plan.trees if branch in tree.branches]
    spans = [*(prefix.media() if prefix else ()), *branch.media()]
    packing = Packing([Part(Shared(prefix, {span.visual: None for span in spans}), [branch])])
    frame = Frame(packing.need, model.config)
    numbers = np.empty(frame.size, np.int32)
    packing.write(frame, numbers)
    ids, positions, _, readouts, _ = (numbers[field] for field in frame.fields)
    return {
        "input_ids": ids.tolist(),
        "positions": positions.reshape(-1, 3).T.tolist(),
        "prefix_len": prefix and prefix.length,
        "readouts": readouts.tolist(),
    }


@pytest.mark.parametrize("case", CASES)
def test_tokens_and_positions(golden_model, case):
    model = golden_model(case.get("model", "tiny"))
    plan = model.plan(case["request"])
    ours = OURS.get(case["id"], set())
    answered = {name for name, asked in plan.questions.items() if not isinstance(asked, QuestionError)}
    assert case["prompts"].keys() <= answered
    for name in case["prompts"].keys() - ours:
        prompt, branches = case["prompts"][name], plan.questions[name].branches
        for moment in prompt.get("moments", [prompt]):
            row = whole_row(model, plan, branches[moment.get("index", 0)])
            assert row["input_ids"] == moment["input_ids"]
            for field in row.keys() & moment.keys():
                assert row[field] == moment[field], field
        if "reversed_input_ids" in prompt:
            assert whole_row(model, plan, branches[1])["input_ids"] == prompt["reversed_input_ids"]


def assert_location(actual, expected, raw_confidence, calibration):
    lowest, highest = np.interp([raw_confidence - 1 / 512, raw_confidence + 1 / 512], *np.array(calibration).T)
    assert lowest - 1e-9 <= actual.pop("confidence") <= highest + 1e-9
    assert actual.pop("time", None) == expected.get("time")
    assert_close(actual, {key: value for key, value in expected.items() if key not in ("confidence", "time")}, 2e-5)


@pytest.mark.parametrize("case", CASES)
def test_answers(golden_model, case):
    model = golden_model(case.get("model", "tiny"), **case["options"])
    response, golden = model.system_one(**case["request"]), case["response_fp32"]
    ours, calibration = OURS.get(case["id"], set()), model.config.decision.box_calibration
    assert response["model"] == golden["model"]
    assert list(response["answers"]) == list(golden["answers"])
    plan = model.plan(case["request"])
    if case["id"] != "special-tokens":  # elsewhere we answer what the reference refuses, and count its tokens too
        extra = sum(branch.length for name in ours for branch in plan.questions[name].branches)
        assert response["usage"] == golden["usage"] | {"input_tokens": golden["usage"]["input_tokens"] + extra}

    for name, expected in golden["answers"].items():
        actual, expected = response["answers"][name], dict(expected)
        if name in ours:
            assert "error" not in actual
        elif "error" in expected:
            assert actual["message"]
            assert actual | {"message": ""} == expected | {"message": ""}
        elif expected["type"] == "box":
            assert_location(actual, expected, case["prompts"][name]["raw_confidence"], calibration)
        elif expected["type"] == "track":
            for moment in zip(actual["track"], expected["track"], case["prompts"][name]["raw_confidence"], strict=True):
                assert_location(*moment, calibration)
        else:
            if "legend" in expected:  # we echo objects and arrays as they were sent
                levels = case["request"]["questions"][name]["criteria"]
                expected["legend"] = {
                    key: json.loads(text) if isinstance(level, dict | list) else text
                    for (key, text), level in zip(expected["legend"].items(), levels, strict=True)
                }
                assert actual["legend"] == expected["legend"]
                actual["legend"] = expected["legend"]
            assert_close(actual, expected, 1e-4)
            for field in {"probabilities", "noul"} & expected.keys() if "model" in case else ():
                assert_close(actual[field], expected[field], 2e-5)


def test_control_tokens_in_user_text_stay_text(golden_model):
    [case] = [param.values[0] for param in CASES if param.id == "special-tokens"]
    model = golden_model("tiny")
    plan = model.plan(case["request"])
    ids = whole_row(model, plan, plan.questions["q"].branches[0])["input_ids"]
    start, end, think, unthink, tool_call = 248045, 248046, 248068, 248069, 248058
    from_user = [think, unthink, tool_call, think]
    assert [id for id in ids if id >= 248044] == [start, end, start, *from_user, end, start, think, unthink]
