"""Token ids, prefix cuts and readout arithmetic against published and recorded cases."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close, read_records

from onepass.answers.boxes import answer_locations, read_boxes
from onepass.answers.decisions import softmax
from onepass.errors import QuestionError
from onepass.media import Frames, Video
from onepass.prompt.planner import Asked
from onepass.prompt.scene import Scene, View
from onepass.prompt.tokens import MediaSpan

VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD, IM_END = 248053, 248054, 248056, 248057, 248046
PICTURE = np.zeros((32, 32, 3), np.uint8)


def unexpanded(segment):
    """A segment's ids with one pad token per medium, as these cases have them."""
    ids = []
    for span in segment.spans:
        if isinstance(span, MediaSpan):
            ids += [VISION_START, VIDEO_PAD if span.visual.times else IMAGE_PAD, VISION_END]
        else:
            ids += span.ids.tolist()
    return ids


def planned_rows(model, case, monkeypatch):
    request = dict(case["request"])
    request["images"] = [PICTURE] * request.get("images", 0)
    request["videos"] = [Frames([PICTURE] * 4, fps=2)] * request.get("videos", 0)
    request["assets"] = dict.fromkeys(request.get("assets", ()), PICTURE)
    moment = request.pop("moment", None)
    # These cases name a Track's moment, and pose Boxes whether or not they have one target.
    monkeypatch.setattr(Video, "windows", None)
    monkeypatch.setattr(Scene, "views", lambda scene, _: [View(scene.plain.front, moment)])
    plan = model.plan(request)
    [tree] = plan.trees
    prefix, rows = unexpanded(tree.prefix), {}
    for name, asked in plan.questions.items():
        if not isinstance(asked, QuestionError):
            ids = prefix + unexpanded(asked.branches[0])
            readouts = [len(ids) + index for index in asked.branches[0].readouts]
            rows[name] = {"ids": ids, "prefix_len": len(prefix), "readouts": readouts}
    return rows


def test_read_once_prompts(data, golden_model, monkeypatch):
    cases = read_records(data / "read-once/prompts.jsonl")
    assert len(cases) == 74
    for case in cases:
        model = golden_model(case["model"])
        rows, encode = planned_rows(model, case, monkeypatch), model.planner.vocabulary.encode
        assert rows.keys() == case["rows"].keys(), case["name"]
        for name, row in rows.items():
            expected = {field: case["rows"][name][field] for field in row}
            if case["name"] == "state_marks_in_header":  # we cut at the state's true end, not at its first mention
                state_end = encode(["\n\nState:\nS"])[0].tolist()
                assert row["ids"][: row["prefix_len"]][-len(state_end) :] == state_end
                assert row["prefix_len"] > expected["prefix_len"]
                expected["prefix_len"] = row["prefix_len"]
            if case["name"] == "ending_17":  # the state ends in <|im_end|>, which we read as text
                assert row["ids"].count(IM_END) == expected["ids"].count(IM_END) - 1 == 2
                continue
            assert row == expected, case["name"]


def test_tokenizer_cases(data, golden_model):
    encode = golden_model("tiny").planner.vocabulary.encode
    for case in read_records(data / "base/golden/tokenizer_cases.jsonl"):
        spells_control_tokens = case["text"] == "<tts_pad><|audio_start|>"
        expected = case["ids_if_file_used_as_is" if spells_control_tokens else "input_ids"]
        assert encode([case["text"]])[0].tolist() == expected


def test_token_ids_and_counts_of_the_published_answers(data, golden_model):
    cases = [case for case in read_records(data / "base/golden/real_answers.jsonl") if "images" not in case["request"]]
    assert cases
    for case in cases:
        plan = golden_model("tiny").plan(case["request"])
        assert plan.input_tokens == case["input_tokens"]
        for name, ids in case.get("input_ids", {}).items():
            assert unexpanded(plan.questions[name].branches[0]) == ids


def test_readouts(data, golden_model):
    for case in read_records(data / "read-once/readouts.jsonl"):
        config, expected = golden_model(case["model"]).config.decision, dict(case["expect"])
        if case["type"] not in ("box", "track"):
            assert config.temperature_for(case["decision_questions"]) == case["temperature"]
            assert_close(softmax(case["logits"][0], case["temperature"]), expected["probabilities"], 2e-7)
            continue
        logits = np.array([np.pad(row, (0, 255 - len(row))) for row in case["logits"]]) / case["temperature"]
        assert read_boxes(logits[None, -4:, :128])[1] == pytest.approx([expected.pop("raw_confidence")], abs=1e-12)
        asked = Asked(SimpleNamespace(type=case["type"]), [View(())], ["branch"])
        answer = answer_locations({"q": asked}, {"branch": logits}, config)["q"]
        point = answer["track"][0] if case["type"] == "track" else answer
        assert_close({field: point[field] for field in expected}, expected, 2e-7)
