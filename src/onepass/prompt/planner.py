"""Planning a request: every prompt that it needs, checked against the length limit before anything is computed."""

from dataclasses import dataclass
from itertools import islice

from onepass.checkpoint.config import Config
from onepass.errors import QuestionError, RequestError
from onepass.media import MediaLimits
from onepass.prompt import wording
from onepass.prompt.composer import Composer, Draft
from onepass.prompt.scene import Scene, View
from onepass.prompt.tokens import Segment, Tree
from onepass.prompt.vocabulary import Vocabulary
from onepass.request import Request
from onepass.request.questions import Decision, Question

MAX_PROMPTS = 32768  # of one request: four tracks through an hour of video at rate 2


@dataclass(slots=True)
class Asked:
    """A question's prompts: one as a rule, two for a choice asked in both orders, one per moment for a Track."""

    question: Question
    views: list[View]
    branches: list[Segment]


@dataclass(slots=True)
class Plan:
    request: Request
    questions: dict[str, Asked | QuestionError]
    trees: list[Tree]

    @property
    def input_tokens(self) -> int:
        return sum([tree.tokens for tree in self.trees])

    @property
    def errors(self) -> dict[str, QuestionError]:
        return {name: asked for name, asked in self.questions.items() if isinstance(asked, QuestionError)}


class Planner:
    def __init__(self, config: Config, vocabulary: Vocabulary, limits: MediaLimits, max_length: int | None) -> None:
        self._config, self.vocabulary, self.media_limits = config.decision, vocabulary, limits
        self._composer = Composer(vocabulary, config.decision.reads_once)
        positions = config.text.max_position_embeddings
        self.long_limit = min(max_length or config.decision.max_length or positions, positions)
        self.limit = min(config.decision.validated_length or self.long_limit, self.long_limit)

    def plan(self, request: Request) -> Plan:
        head, scene = self._head(request), Scene(request, self.media_limits)
        questions: dict[str, Asked | QuestionError] = {}
        drafts: list[Draft] = []
        for name, question in request.questions.items():
            if isinstance(question, QuestionError):
                questions[name] = question
                continue
            try:
                views, bodies = self._bodies(question, scene, request.permutation_average)
                drafts += [
                    Draft(view.front, scene.place_images(body, view), question.type)
                    for view, body in zip(views, bodies, strict=True)
                ]
                questions[name] = Asked(question, views, [])
            except QuestionError as error:
                questions[name] = error.with_traceback(None)
            if len(drafts) > MAX_PROMPTS:
                raise RequestError(
                    f"too many tokens: the questions need over {MAX_PROMPTS:,} prompts, a track one for each moment",
                    "request_tokens",
                )

        prompts = iter(self._composer.compose(head, drafts) if drafts else ())
        limit = self.long_limit if request.long_context else self.limit
        trees: dict[Segment | None, list[Segment]] = {}
        for name, asked in questions.items():
            if isinstance(asked, QuestionError):
                continue
            own = list(islice(prompts, len(asked.views)))
            length = max([branch.length + (prefix.length if prefix else 0) for prefix, branch in own])
            if length > limit:
                questions[name] = self._too_long(length, limit)
                continue
            for prefix, branch in own:
                asked.branches.append(branch)
                trees.setdefault(prefix, []).append(branch)
        return Plan(request, questions, [Tree(prefix, branches) for prefix, branches in trees.items()])

    def _head(self, request: Request) -> str:
        if not self._config.lists_questions or request.composed or request.has_media:
            return wording.head(request.state, None)
        listed = [question for question in request.questions.values() if isinstance(question, Decision)]
        if request.permutation_average and any(map(_has_order, listed)):
            raise RequestError(
                "permutation_average cannot reverse the options of a text request on this model, "
                "whose prompt lists them once for all questions"
            )
        return wording.head(request.state, listed)

    def _bodies(self, question: Question, scene: Scene, both_orders: bool) -> tuple[list[View], list[str]]:
        codes = self._config.codes
        if isinstance(question, Decision):
            bodies = [wording.decision_body(question.instructions, question.options, codes)]
            if both_orders and _has_order(question):
                bodies.append(wording.decision_body(question.instructions, question.options[::-1], codes))
            return [scene.plain] * len(bodies), bodies
        views = scene.views(question)
        return views, [wording.location_body(question, view.moment, codes) for view in views]

    def _too_long(self, length: int, limit: int) -> QuestionError:
        advice = f"; long_context raises it to {self.long_limit}" if limit < length <= self.long_limit else ""
        count = f"at least {length}" if length >= self.vocabulary.enough else length
        return QuestionError(
            f"the prompt has {count} tokens and the maximum context length is {limit}{advice}. Nothing was truncated",
            "question_tokens",
            "max_length_exceeded",
        )


def _has_order(question: Decision) -> bool:
    return question.type == "choice" and len(question.options) > 1
