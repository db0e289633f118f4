"""The file of questions that every row of a table is asked."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml

from onepass.checkpoint.config import Config
from onepass.data.requests import parse_object, unique
from onepass.errors import OnepassError, QuestionError
from onepass.request import parse_request
from onepass.request.questions import BOX_TYPES, Question
from onepass.request.text import show

NUMBER_FIELDS = ("at", "rate")
FIELDS = {"type", "instructions", "criteria", *NUMBER_FIELDS}
KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _TextLoader(yaml.SafeLoader):
    """Keeps words as they are written. YAML would read the option `no` as false, and `010` as 8."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        unique([(str(key.value), None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def read_questions(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        return _parse_yaml(content) if path.suffix.lower() in (".yaml", ".yml") else parse_object(content)
    except (ValueError, RecursionError, yaml.YAMLError) as error:  # a tag like `!!int` raises a plain ValueError
        raise OnepassError(f"{path} must map each question's id to the question, in JSON or YAML: {error}") from None


def check_questions(questions: Mapping[str, Any], config: Config) -> dict[str, Question]:
    """A bad one would fail on every row, so it stops the run."""
    checked = {}
    for name, question in parse_request(config, state="", questions=questions).questions.items():
        show(name, f"the question id {name!r:.80}")  # it names columns, so it must be valid Unicode
        if isinstance(question, QuestionError):
            raise OnepassError(f"the question {name!r:.80} cannot be asked: {question}")
        if unknown := questions[name].keys() - FIELDS:  # a misspelt `instructions` would silently get the default
            raise OnepassError(f"the question {name!r:.80} has the unknown field {min(map(repr, unknown))}")
        checked[name] = question
    return checked


def _parse_yaml(content: bytes) -> dict[str, Any]:
    questions = yaml.load(content, _TextLoader)
    if not isinstance(questions, dict):
        raise OnepassError("it is not a mapping")
    for question in questions.values():
        if isinstance(question, dict) and question.get("type") in BOX_TYPES:
            for field in question.keys() & NUMBER_FIELDS:
                with suppress(TypeError, ValueError):  # the question's own check names it
                    question[field] = float(question[field])
    return questions
