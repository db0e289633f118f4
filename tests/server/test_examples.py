import runpy
import subprocess
import sys

import pytest
from server.running import ENVIRONMENT, KEY, MAX_LENGTH, ROOT

MESSAGE = "What is the capital of Peru?"


def run(name, server, message, key=KEY):
    environment = ENVIRONMENT | {"ONEPASS_URL": server.url, "ONEPASS_API_KEY": key}
    command = [sys.executable, ROOT / "examples" / name]
    return subprocess.run(command, input=message, capture_output=True, text=True, env=environment)


@pytest.fixture
def example(keyed, monkeypatch):
    """An example's function, and its globals, whose thresholds a random model needs moved."""
    monkeypatch.setenv("ONEPASS_URL", keyed.url)
    monkeypatch.setenv("ONEPASS_API_KEY", KEY)

    def load(name, function):
        found = runpy.run_path(str(ROOT / "examples" / name))[function]
        return found, found.__globals__

    return load


def test_the_router_takes_a_likely_choice_and_else_falls_back(example, base_model):
    route, settings = example("route_prompt.py", "route")
    question = {
        "type": "choice",
        "instructions": "Which model should answer this prompt?",
        "criteria": settings["ROUTES"],
    }
    answer = base_model.system_one(state=MESSAGE, questions={"q": question})["answers"]["q"]
    best = max(answer["probabilities"].values())
    settings.update(FALLBACK="fallback", MIN_PROBABILITY=best - 1e-3)
    assert route(MESSAGE) == answer["choice"]
    assert route("x" * MAX_LENGTH) == "fallback"
    settings.update(MIN_PROBABILITY=best + 1e-3)
    assert route(MESSAGE) == "fallback"


def test_the_guard_blocks_what_is_above_its_threshold(example, base_model):
    objections, settings = example("guard_input.py", "objections")
    questions = {name: {"type": "noul", "instructions": text} for name, text in settings["RISKS"].items()}
    risks = {
        name: a["noul"] for name, a in base_model.system_one(state=MESSAGE, questions=questions)["answers"].items()
    }
    settings.update(MAX_RISK=max(risks.values()) + 1e-4)
    assert objections(MESSAGE) == []
    settings.update(MAX_RISK=max(risks.values()) - 1e-4)
    assert objections(MESSAGE) == [max(risks, key=risks.get)]


def test_the_router_as_a_program(keyed):
    result = run("route_prompt.py", keyed, MESSAGE)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.strip() in ("small", "code", "large")


def test_the_guard_fails_closed(keyed):
    results = [run("guard_input.py", keyed, "x" * MAX_LENGTH), run("guard_input.py", keyed, MESSAGE, key="wrong")]
    with keyed.sabotage("nan"):
        results.append(run("guard_input.py", keyed, MESSAGE))
    assert {(result.returncode, result.stdout) for result in results} == {(1, "blocked: unchecked (HTTPStatusError)\n")}
