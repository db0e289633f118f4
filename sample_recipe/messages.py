"""The text of the sample's world: Banking77 and NLU++, both by PolyAI under CC BY 4.0, and generated urgency."""

import csv
import gzip
import json
from pathlib import Path
from random import Random

from onepass.data import Row
from sample_recipe.questions import Labelled, choice, noul, row, score

INTENT_QUESTION = "Which intent does this banking customer message express?"
OTHER_INTENT_QUESTIONS = ("What does the customer want?", "What is this message about?", "Which intent?", "")
VALIDATION_EVERY = 20  # of Banking77's training split
FOLDS = {"train": range(17), "validation": [17], "test": [18, 19]}  # of NLU++

URGENCY_QUESTIONS = ("How urgent is it?", "How urgent is this message?", "How soon?")
URGENCY_LEVELS = (("can wait", "normal", "urgent"), ("low", "medium", "high"), ("Low", "Medium", "High"))
URGENCY_PHRASES = (  # by level: the label is whichever phrase was added to the message
    ("No rush.", "There is no hurry.", "It can wait.", "Whenever you have time.", "It is not urgent.", "Just curious.",
     "Next week is fine.", "Take your time."),
    ("",),
    ("It is urgent!", "This is an emergency!", "Please hurry!", "I need this right now!", "Help me immediately!",
     "As soon as possible, please.", "This cannot wait.", "Please fix it today!", "Urgent!", "ASAP please."),
)  # fmt: skip
WORD_DROPOUT = 0.12
MIXED_SHARE = 0.3  # of training messages are made from two, as there are few enough to learn by heart


class Messages:
    """One split of a folder that holds `banking77/` and `nlupp/`."""

    def __init__(self, folder: Path, split: str) -> None:
        self.intents: list[str] = json.loads((folder / "banking77/categories.json").read_bytes())
        with (folder / f"banking77/{'test' if split == 'test' else 'train'}.csv").open(encoding="utf-8") as file:
            lines = [(line["text"], line["category"]) for line in csv.DictReader(file)]
        self.queries = [
            line
            for index, line in enumerate(lines)
            if split == "test" or (index % VALIDATION_EVERY == 0) == (split == "validation")
        ]
        with gzip.open(folder / "nlupp/examples.jsonl.gz") as file:
            self.turns = [turn for turn in map(json.loads, file) if turn["fold"] in FOLDS[split]]
        ontology = json.loads((folder / "nlupp/ontology.json").read_bytes())["intents"]
        self.topics = {  # by domain: each topic's yes/no question
            domain: {
                name: topic["description"]
                for name, topic in ontology.items()
                if {domain, "general"} & {*topic["domain"]}
            }
            for domain in ("banking", "hotels")
        }
        self._texts = {intent: [text for text, own in self.queries if own == intent] for intent in self.intents}
        words = {intent: set(intent.split("_")) for intent in self.intents}
        self._near = {intent: [other for other in words if words[other] & words[intent]] for intent in words}

    def intent_question(self, random: Random, intent: str, count: int) -> Labelled:
        """As it is measured: `count` shuffled options, one of them right."""
        return choice(INTENT_QUESTION, self._options(random, intent, count, self.intents), intent)

    def topic_question(self, turn: dict, topic: str) -> Labelled:
        return noul(self.topics[turn["domain"]][topic], topic in turn["intents"])

    def draw_query(self, random: Random) -> Row:
        """A training row of Banking77, varied in its words, its question and its options."""
        text, intent = random.choice(self.queries)
        if random.random() < MIXED_SHARE:
            first, second = text.split(), random.choice(self._texts[intent]).split()
            text = " ".join(first[: (len(first) + 1) * 2 // 3] + second[len(second) // 3 :])
        labelled = []
        for _ in range(2):
            [count] = random.choices([random.randint(2, 12), random.randint(13, 76), len(self.intents)], [88, 8, 4])
            near = self._near[intent]  # random options are seldom close enough to teach the fine distinctions
            options = self._options(
                random, intent, count, near if count < len(near) * random.random() else self.intents
            )
            gap = random.choice("___ ")
            wording = random.choice([INTENT_QUESTION, random.choice(OTHER_INTENT_QUESTIONS)])
            labelled.append(choice(wording, [option.replace("_", gap) for option in options], intent.replace("_", gap)))
        return _varied(random, text, labelled)

    def draw_turn(self, random: Random) -> Row:
        """A training row of NLU++. Few of its questions are true, so those are asked more often."""
        turn, other = random.choices(self.turns, k=2)
        if turn["domain"] == other["domain"] and random.random() < 2 * MIXED_SHARE:
            turn = turn | {"text": f"{turn['text']} {other['text']}", "intents": turn["intents"] + other["intents"]}
        asked = [topic for topic in turn["intents"] if random.random() < 0.4 and topic in self.topics[turn["domain"]]]
        labelled = [
            self.topic_question(turn, topic) for topic in asked + random.sample([*self.topics[turn["domain"]]], 7)
        ]
        for question, _ in labelled:
            question["instructions"] = random.choice([question["instructions"], question["instructions"].capitalize()])
        return _varied(random, turn["text"], labelled)

    @staticmethod
    def _options(random: Random, intent: str, count: int, pool: list[str]) -> list[str]:
        options = random.sample([other for other in pool if other != intent], count - 1)
        options.insert(random.randrange(count), intent)
        return options


def with_urgency(random: Random, text: str) -> tuple[str, Labelled]:
    level = random.randrange(len(URGENCY_PHRASES))
    parts = [text, random.choice(URGENCY_PHRASES[level])][:: random.choice([1, 1, -1])]
    return " ".join(parts).strip(), score(random.choice(URGENCY_QUESTIONS), random.choice(URGENCY_LEVELS), level)


def _varied(random: Random, text: str, labelled: list[Labelled]) -> Row:
    text = " ".join(word for word in text.split() if random.random() > WORD_DROPOUT) or text
    text = random.choice([text, text, text.lower(), text.capitalize()])
    text = random.choice([text, text, text.rstrip(".?!"), text.rstrip(".?!") + random.choice(".?!")])
    if random.random() < 0.25:
        text, urgency = with_urgency(random, text)
        labelled = [*labelled, urgency]
    return row(text, labelled)
