"""Write rows that training never saw, for `onepass eval` and `onepass calibrate`.

    python -m sample_recipe.held_out DATA validation --out FOLDER

`validation` is for choices and calibration, and `test` for the reported figures alone. Pictures are PNG files and
clips are H.264 at 24 frames a second, so the figures include decoding.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import av
import numpy as np
from PIL import Image

from onepass import Frames
from onepass.data import BoxTarget, DecisionTarget, Row, Target
from onepass.prompt.wording import EDGES
from sample_recipe import shapes
from sample_recipe.messages import Messages, with_urgency
from sample_recipe.questions import row

PICTURES, CLIPS, FPS = 400, 120, 24


def collections(messages: Messages, random: Random) -> dict[str, Iterator[Row]]:
    def intents(count: int) -> Iterator[Row]:
        return (row(text, [messages.intent_question(random, intent, count)]) for text, intent in messages.queries)

    def topics() -> Iterator[Row]:
        for turn in messages.turns:
            yield row(turn["text"], [messages.topic_question(turn, name) for name in messages.topics[turn["domain"]]])

    return {
        "intents-8": intents(8),
        "intents-77": intents(len(messages.intents)),
        "topics": topics(),
        "urgency": (row(text, [asked]) for text, asked in (with_urgency(random, q) for q, _ in messages.queries)),
        "pictures": (shapes.draw_picture(random, random.choice(shapes.PICTURE_SIZES))[0] for _ in range(PICTURES)),
        "clips": (shapes.draw_clip(random, random.choice(shapes.FRAME_SIZES), FPS)[0] for _ in range(CLIPS)),
    }


def to_json(labelled: Row, stem: Path) -> str:
    """Saves the row's picture or clip under `stem`."""
    fields: dict[str, Any] = dict(labelled.request)
    fields |= {"expected": {name: _gold(target) for name, target in labelled.targets.items()}}
    if "images" in fields:
        Image.fromarray(fields["images"][0]).save(path := stem.with_suffix(".png"))
        fields["images"] = [path.name]
    if "videos" in fields:
        save_clip(fields["videos"][0], path := stem.with_suffix(".mp4"), "libx264")
        fields["videos"] = [path.name]
    return json.dumps(fields)


def _gold(target: Target) -> Any:
    if isinstance(target, DecisionTarget):
        return target.probabilities
    if isinstance(target, BoxTarget):
        return dict(zip(EDGES, target.edges, strict=True))
    points = zip(target.times, target.boxes, strict=True)
    return [{"time": time, "box": edges and _gold(BoxTarget(edges))} for time, edges in points]


def save_clip(clip: Frames, path: Path, codec: str) -> None:
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, round(clip.fps))
        assert isinstance(stream, av.VideoStream)
        frames = np.asarray(clip.frames)
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder that holds banking77/ and nlupp/")
    parser.add_argument("split", choices=["validation", "test"])
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)
    for name, rows in collections(Messages(arguments.data, arguments.split), Random(arguments.split)).items():
        lines = (to_json(labelled, arguments.out / f"{name}-{index}") for index, labelled in enumerate(rows))
        (arguments.out / f"{name}.jsonl").write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    main()
