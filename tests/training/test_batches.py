"""What the trainer computes is what serving computes, and its goals are the gold answers."""

import math
from random import Random

import numpy as np
import pytest
import torch
from support import QUESTIONS

from onepass import Frames
from onepass.checkpoint.weights import load_network
from onepass.data import BoxTarget, DecisionTarget, Row, TrackTarget
from onepass.training.batch import Batch
from onepass.training.examples import Example, fill_passes, shuffle_options
from onepass.training.finetune import make_trainer
from onepass.training.settings import Settings

PIXELS = np.random.default_rng(0).integers(256, size=(6, 64, 96, 3), dtype=np.uint8)
TARGETS = {"team": DecisionTarget((0.25, 0.75)), "urgency": DecisionTarget((0, 0, 1))}  # "angry" has none
EDGES = 0.2, 0.613, 0.31, 0.9
DECISIONS = [
    Row(1, {"state": "I was charged twice.", "questions": QUESTIONS}, TARGETS),
    Row(2, {"state": "See.", "questions": QUESTIONS, "images": [PIXELS[0], PIXELS[1]], "videos": [PIXELS]}, TARGETS),
]
BOX = {"q": {"type": "box", "instructions": "it"}}
LOCATIONS = [
    Row(3, {"state": "", "questions": BOX, "images": [PIXELS[2]]}, {"q": BoxTarget(EDGES)}),
    Row(4, {"state": "", "questions": BOX, "images": [PIXELS[3, :12]]}, {"q": BoxTarget(EDGES)}),  # letterboxed
    Row(
        5,
        {"state": "", "questions": {"q": {"type": "track", "instructions": "it"}}, "videos": [Frames(PIXELS, 2)]},
        {"q": TrackTarget((0.25, 1.25, 2.25), (EDGES, None, EDGES))},
    ),
]


def batches(model, rows, pass_tokens=10_000):
    examples = [Example.of(row, model.planner, model.config) for row in rows]
    return [Batch.pack(packing, examples, model.config) for packing in fill_passes(examples, pass_tokens)]


def full_trainer(folder, model):
    network = load_network(folder, model.config, torch.device("cpu"), torch.float32)
    return make_trainer(network, Settings(method="full"), torch.float32, has_media=True)


@pytest.mark.parametrize("family", ["base", "once"])
def test_the_loss_is_the_log_loss_of_the_served_answers(request, family):
    folder, model = (request.getfixturevalue(f"{family}_{kind}") for kind in ("folder", "model"))
    served = [
        -sum(
            gold * math.log(p)
            for gold, p in zip(target.probabilities, answers[name]["probabilities"].values(), strict=True)
        )
        for answers in (model.system_one(**row.request)["answers"] for row in DECISIONS)
        for name, target in TARGETS.items()
    ]
    [batch] = batches(model, DECISIONS)
    assert full_trainer(folder, model).learner.losses(batch).tolist() == pytest.approx(served, abs=1e-4)


@pytest.mark.parametrize("row", LOCATIONS, ids=["box", "letterbox", "track"])
def test_a_model_that_meets_its_goals_gives_the_gold_answer(once_model, row):
    example = Example.of(row, once_model.planner, once_model.config)
    logits = {
        branch: np.log([np.pad(goal.probabilities, (0, 255 - len(goal.probabilities))) + 1e-30 for goal in goals])
        for branch, goals in example.goals.items()
    }
    answer = once_model.respond(example.plan, logits)["answers"]["q"]
    points = answer.get("track", [answer | {"visible": 1}])
    assert [round(point["visible"]) for point in points] == ([1, 0, 1] if "track" in answer else [1])
    for point in points[::2]:
        assert list(point["box"].values()) == pytest.approx(EDGES, abs=1e-4)


def test_small_passes_and_checkpointing_change_no_gradient(once_folder, once_model):
    whole, cut = full_trainer(once_folder, once_model), full_trainer(once_folder, once_model)
    cut.learner.recompute_layers()
    pieces = batches(once_model, DECISIONS + LOCATIONS, pass_tokens=300)
    assert len(pieces) > len(DECISIONS + LOCATIONS)
    torch.testing.assert_close(cut.step(pieces, 1), whole.step(batches(once_model, DECISIONS + LOCATIONS), 1))
    for name, weight in whole.weights.items():
        assert (cut.weights[name].grad - weight.grad).norm() < 1e-3 * weight.grad.norm(), name


def test_shuffled_options_keep_their_shares():
    orders = set()
    for seed in range(10):
        row = shuffle_options(DECISIONS[0], Random(seed))
        criteria = row.request["questions"]["team"]["criteria"]
        assert dict(zip(criteria, row.targets["team"].probabilities, strict=True)) == {"billing": 0.25, "other": 0.75}
        assert row.request["questions"] == QUESTIONS  # dicts are equal in any order, and a score's levels are a list
        orders.add(tuple(criteria))
    assert len(orders) == 2
