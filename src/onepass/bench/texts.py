"""Text requests of a known size that no cache has seen."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from onepass.api import Model

WORDS = (  # noqa: SIM905 (in the published tokenizer, each is one token after a space)
    "account order card payment refund delivery customer message today yesterday late wrong broken missing please "
    "check the my was not and but after before charged twice screen password email address parcel price manager"
).split()


def words(count: int, pool: Sequence[str] = WORDS) -> str:
    return "".join(" " + word for word in random.choices(pool, k=count))


def short_questions(count: int, pool: Sequence[str] = WORDS) -> dict[str, Any]:
    criteria = {"billing": None, "shipping": None, "other": None}
    return {
        f"q{i}": {"type": "choice", "instructions": f"Is{words(5, pool)}?", "criteria": criteria} for i in range(count)
    }


def new_requests(model: Model, questions: int, tokens: int = 0, **media: list[bytes]) -> Iterator[dict[str, Any]]:
    """Endless different requests of one size. The state fills a one-question prompt up to `tokens`, media aside.

    That is exact with the published tokenizer. With another it may fall short by part of a word.
    """
    word_tokens, pool = _even_words(model)
    least = model.plan({"state": "Note:", "questions": short_questions(1, pool)}).input_tokens
    count = max(0, tokens - least) // word_tokens
    while True:
        yield {"state": f"Note:{words(count, pool)}", "questions": short_questions(questions, pool), **media}


def _even_words(model: Model) -> tuple[int, list[str]]:
    """The commonest number of tokens in a word, and the words that have it, so that any draw is as long as another."""
    pools = defaultdict(list)
    for word, ids in zip(WORDS, model.planner.vocabulary.encode([" " + word for word in WORDS]), strict=True):
        pools[len(ids)].append(word)
    return max(pools.items(), key=lambda item: len(item[1]))
