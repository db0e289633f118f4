import math

import numpy as np
import pytest
from evaluation.labelled import BOX, FIND, FOLLOW
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as reference

from onepass import RequestError
from onepass.data import BoxTarget, DecisionTarget, Row, TrackTarget
from onepass.evaluation import intervals
from onepass.evaluation.agreement import compare
from onepass.evaluation.confidence import automation, calibration_error, coverage
from onepass.evaluation.intervals import bootstrap, share
from onepass.evaluation.metrics import measure
from onepass.evaluation.outcomes import iou, read_outcomes
from onepass.evaluation.summary import values

FAILED = {"error": "max_length_exceeded", "message": "too long"}


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 5)


def outcomes_of(question, cases):
    """Each case is a request of its own: a target and an answer."""
    return [
        outcome
        for line, (target, answer) in enumerate(cases)
        for outcome in read_outcomes(
            Row(line, {"questions": {"q": question}}, {"q": target}), {"answers": {"q": answer}}
        )
    ]


def measured(question, cases):
    return values(measure(outcomes_of(question, cases), 0.05))[question["type"]]


def assert_holds(metrics, **expected):
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def noul(gold, p):
    return DecisionTarget((1 - gold, gold)), FAILED if p is None else {"noul": p}


def graded(gold, p):
    options = dict(zip("abc", p, strict=True))
    return DecisionTarget(gold), {"probabilities": options, "choice": max(options, key=options.get), "confidence": 0.5}


def located(right, **fields):
    """Against BOX, a right edge of 0.2 + 0.4 x has an IoU of x."""
    return {"box": BOX | {"right": right}, "confidence": 0.5} | fields


@pytest.mark.usefixtures("few_resamples")
class TestValues:
    def test_choice_against_scikit_learn(self):
        random = np.random.default_rng(0)
        p = random.dirichlet([1, 1, 1], 90)
        truth = np.array([random.choice(3, p=row) for row in p])
        cases = [graded(np.eye(3)[label], row) for label, row in zip(truth, p, strict=True)]
        assert_holds(
            measured({"type": "choice", "criteria": dict.fromkeys("abc")}, cases),
            accuracy=reference.accuracy_score(truth, p.argmax(1)),
            macro_f1=reference.f1_score(truth, p.argmax(1), average="macro"),
            log_loss=reference.log_loss(truth, p),
            brier=reference.brier_score_loss(truth, p),
        )

    def test_noul_against_scikit_learn(self):
        random = np.random.default_rng(1)
        p = np.append(random.random(90), 0.5)
        truth = random.random(91) < p
        assert_holds(
            measured({"type": "noul"}, map(noul, truth.astype(float), p)),
            accuracy=reference.accuracy_score(truth, p >= 0.5),
            f1=reference.f1_score(truth, p >= 0.5),
            auroc=reference.roc_auc_score(truth, p),
            log_loss=reference.log_loss(truth, p),
            brier=reference.brier_score_loss(truth, p),
        )

    def test_failures_are_wrong(self):
        metrics = measured({"type": "noul"}, [noul(1, 0.9), noul(0, 0.2), noul(1, None), noul(0, None)])
        assert_holds(metrics, questions=4, failed=2, accuracy=0.5, f1=0.5, brier=0.025)

    def test_nothing_answered(self):
        assert_holds(measured({"type": "noul"}, [noul(1, None)]), accuracy=0, auroc=None, ece=None, threshold=None)

    def test_soft_scores(self):
        cases = [graded((0, 0.5, 0.5), (0.1, 0.2, 0.7)), graded((0.75, 0.25, 0), (0.2, 0.5, 0.3))]
        assert_holds(
            measured({"type": "score"}, cases),
            accuracy=0.5, mean_absolute_error=(0.1 + 0.85) / 2, ece=(0.2 + 0.25) / 2, brier=(0.14 + 0.455) / 2,
        )  # fmt: skip

    def test_boxes(self):
        answers = [located(0.56, confidence=0.9), located(0.44, confidence=0.3), located(0.28), FAILED]
        assert_holds(
            measured(FIND, [(BoxTarget(tuple(BOX.values())), answer) for answer in answers]),
            accuracy=0.5, accuracy_at_75=0.25, mean_iou=(0.9 + 0.6 + 0.2) / 4, confidence_auroc=0.5,
        )  # fmt: skip

    def test_tracks(self):
        edges = tuple(BOX.values())
        target = TrackTarget((0, 0.1, 1, 2), (edges, edges, edges, None))
        points = [
            located(0.528, time=0, visible=0.9),
            located(0.288, time=1, visible=0.2),
            located(1, time=2, visible=0),
        ]
        answered = (target, {"track": points})
        assert_holds(measured(FOLLOW, [answered]), success_auc=(17 + 5) / 42, at_time_accuracy=0.5, presence_f1=2 / 3)
        assert_holds(
            measured(FOLLOW, [answered, (target, FAILED)]),
            moments=6, success_auc=22 / 84, at_time_accuracy=0.25, presence_f1=1 / 3,
        )  # fmt: skip

    def test_agreement(self):
        ours = outcomes_of({"type": "noul"}, [noul(1, 0.9), noul(1, 0.4), noul(1, None)])
        theirs = outcomes_of({"type": "noul"}, [noul(1, 0.9), noul(1, 0.8), noul(1, 0.7)])
        divergence = 0.8 * math.log(0.8 / 0.4) + 0.2 * math.log(0.2 / 0.6)
        metrics = values({"": compare(ours, theirs)})[""]
        assert_holds(metrics, failed=1, top_answer=1 / 3, gap_mean=0.2, kl_max=divergence, kl_p50=divergence / 2)


def test_fault_of_a_request_fails_each_question():
    row = Row(1, {"questions": {"a": {"type": "noul"}, "b": FIND}}, {})
    assert [outcome.failure for outcome in read_outcomes(row, RequestError("damaged"))] == ["damaged", "damaged"]


def test_calibration_error_and_coverage_by_hand():
    stated, correct = np.array([1, 0.92, 0.55, 0.55]), np.array([True, False, True, True])
    assert calibration_error(stated, correct) == pytest.approx((0.46 + 0.45) / 2)
    shares, errors = coverage(np.append(stated, np.nan), np.append(correct, False))
    assert (list(shares), list(errors)) == ([0.2, 0.4, 0.8], [0, 0.5, 0.25])


@given(st.lists(st.booleans(), min_size=1), st.integers(1, 40))
def test_copies_of_a_question_add_no_certainty(events, copies):
    exact = stats.binomtest(sum(events), len(events)).proportion_ci()
    estimate = share(np.arange(len(events)).repeat(copies), np.repeat(events, copies))
    assert estimate.interval == pytest.approx(tuple(exact))


def test_bootstrap_resamples_requests():
    sample = np.random.default_rng(0).normal(10, 1, 50)
    low, high = bootstrap(np.mean, np.arange(50).repeat(20), sample.repeat(20), most=math.inf).interval
    assert high - low == pytest.approx(2 * stats.t.isf(0.025, 49) * stats.sem(sample), rel=0.1)
    assert bootstrap(np.mean, [1, 1], [0.2, 0.4]).interval is None


def test_a_few_right_answers_prove_nothing():
    confidence, correct = np.linspace(0.9, 1, 400), np.ones(400, bool)
    assert automation(np.arange(400), confidence, correct, 0.05)["automated_share"].value == 1
    assert automation(np.arange(400) // 20, confidence, correct, 0.05)["threshold"].value is None


def test_threshold_keeps_its_promise_on_new_data():
    """Here an answer errs with chance 0.3 (1 - confidence), so those from t up err at 0.15 (1 - t)."""
    random, thresholds = np.random.default_rng(0), []
    for _ in range(40):
        confidence = random.random(3000)
        found = automation(np.arange(3000), confidence, random.random(3000) > 0.3 * (1 - confidence), 0.05)
        thresholds.append(found["threshold"].value or 1)
        assert found["automated_share"].value == np.mean(confidence >= thresholds[-1])
    assert np.mean(0.15 * (1 - np.array(thresholds)) > 0.05) <= 0.05
    assert np.median(thresholds) < 0.9


SIDES = st.lists(st.integers(0, 12), min_size=2, max_size=2, unique=True).map(sorted)


@given(SIDES, SIDES, SIDES, SIDES)
def test_iou_counts_cells(rows, columns, other_rows, other_columns):
    first, second = np.zeros((2, 12, 12), bool)
    first[slice(*rows), slice(*columns)] = second[slice(*other_rows), slice(*other_columns)] = True
    expected = (first & second).sum() / (first | second).sum()
    assert iou((*rows, *columns), (*other_rows, *other_columns)) == pytest.approx(expected)
