"""The pictures and clips of the sample's world: coloured shapes on a plain ground. All labels are generated."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import product
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from onepass import Frames
from onepass.data import BoxTarget, Edges, Row, TrackTarget
from onepass.media.sampling import pair_times, window_frames
from sample_recipe.questions import Labelled, choice, noul, row, score

COLOURS = {
    "red": (220, 45, 45),
    "green": (45, 170, 70),
    "blue": (45, 95, 225),
    "yellow": (240, 210, 40),
    "purple": (150, 65, 190),
    "orange": (245, 135, 30),
}
KINDS = ("circle", "square", "triangle")
LOOKS = list(product(COLOURS, KINDS))
SIDES = 0.18, 0.42  # of a shape, in shorter sides of the picture
SPEED = 0.16  # the most that a shape moves in a second, in sides of the picture
COUNTS = (("1", "2", "3", "4"), ("one", "two", "three", "four"))
PICTURE_SIZES = [(256, 256)] * 8 + [(256, 320), (256, 352), (256, 384), (320, 256), (320, 320), (384, 512), (480, 640)]
FRAME_SIZES = [(128, 128)] * 5 + [(128, 192), (128, 224), (160, 160), (192, 256), (256, 256), (256, 320)]
CLIP_SECONDS = 2, 8
STATES = (None, None, "Some shapes.", "A picture of shapes.", "Coloured shapes on a plain background.")

Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class Shape:
    colour: str
    kind: str
    fill: tuple[int, ...]
    extent: tuple[float, float]  # these three are down, across, as fractions of the picture
    start: tuple[float, float]
    velocity: tuple[float, float]
    hidden: range  # whole seconds

    def edges(self, time: float) -> Edges | None:
        return None if int(time) in self.hidden else self.place(time)

    def place(self, time: float) -> Edges:
        top, left = (  # it bounces off the borders
            (1 - extent) - abs((start + speed * time) % (2 * (1 - extent)) - (1 - extent))
            for start, speed, extent in zip(self.start, self.velocity, self.extent, strict=True)
        )
        return top, top + self.extent[0], left, left + self.extent[1]


def draw_picture(random: Random, size: Size) -> tuple[Row, list[Shape]]:
    shapes = _scatter(random, size, random.randint(1, 4), seconds=0)
    labelled: list[Labelled] = []
    for shape in random.sample(shapes, min(3, len(shapes))):
        labelled.append(({"type": "box", "instructions": _name(random, shape, shapes)}, BoxTarget(shape.place(0))))
    labelled += random.sample(_about(random, shapes), 3)
    return row(random.choice(STATES), labelled, images=[render(random, shapes, size, [0])[0]]), shapes


def draw_clip(random: Random, size: Size, fps: float | None = None) -> tuple[Row, list[Shape]]:
    rate = random.choice([1, 1, 1, 2])
    seconds = random.randint(CLIP_SECONDS[0], CLIP_SECONDS[1] if rate == 1 else 5)
    fps = fps or rate * random.choice([2, 5, 5])  # these give the moments' times every last digit that films do
    shapes = _scatter(random, size, random.randint(1, 3), seconds)
    times = np.arange(seconds * fps) / fps
    [window] = window_frames(len(times), fps, rate)
    moments = pair_times(window, fps)

    labelled: list[Labelled] = []
    for shape in random.sample(shapes, min(2, len(shapes))):
        target = TrackTarget(moments, tuple(map(shape.edges, moments)))
        labelled.append(({"type": "track", "instructions": _name(random, shape, shapes), "rate": rate}, target))
    if random.random() < 0.15 and not _find(shapes, *(look := random.choice(LOOKS))):
        absent = {"type": "track", "instructions": "the {} {}".format(*look), "rate": rate}
        labelled.append((absent, TrackTarget((0.0,), (None,))))
    for shape in shapes if rate == 1 else ():
        if edges := shape.edges(moment := random.choice(moments)):
            labelled.append(
                ({"type": "box", "instructions": _name(random, shape, shapes), "at": moment}, BoxTarget(edges))
            )
    return row(random.choice(STATES), labelled, videos=[Frames(render(random, shapes, size, times), fps)]), shapes


def _scatter(random: Random, size: Size, count: int, seconds: int) -> list[Shape]:
    """Up to `count` shapes that start apart. Many share a colour or a kind, so that both words matter."""
    colours = random.sample(list(COLOURS), random.choice([2, len(COLOURS)]))
    shapes: list[Shape] = []
    for colour, kind in random.sample(list(product(colours, KINDS)), count):
        for _ in range(20):
            side = random.uniform(*SIDES) * min(size)
            extent = side / size[0], side / size[1]
            start = random.uniform(0, 1 - extent[0]), random.uniform(0, 1 - extent[1])
            if all(_apart(start, extent, other) for other in shapes):
                fill = tuple(min(255, max(0, value + random.randint(-25, 25))) for value in COLOURS[colour])
                velocity = random.uniform(-SPEED, SPEED), random.uniform(-SPEED, SPEED)
                first, stop = (
                    sorted(random.sample(range(seconds + 1), 2)) if seconds and random.random() < 0.5 else (0, 0)
                )
                shapes.append(Shape(colour, kind, fill, extent, start, velocity, range(first, stop)))
                break
    return shapes


def _apart(start: tuple[float, float], extent: tuple[float, float], other: Shape) -> bool:
    return any(start[i] > other.start[i] + other.extent[i] or other.start[i] > start[i] + extent[i] for i in (0, 1))


def _find(shapes: list[Shape], colour: str | None = None, kind: str | None = None) -> list[Shape]:
    return [shape for shape in shapes if colour in (None, shape.colour) and kind in (None, shape.kind)]


def _name(random: Random, shape: Shape, shapes: list[Shape]) -> str:
    names = [f"{shape.colour} {shape.kind}"] * 4
    names += [shape.kind] * (len(_find(shapes, kind=shape.kind)) == 1)
    names += [f"{shape.colour} shape"] * (len(_find(shapes, shape.colour)) == 1)
    return random.choice(["the {}", "the {}", "{}", "The {}", "Find the {}.", "Where is the {}?"]).format(
        random.choice(names)
    )


def _about(random: Random, shapes: list[Shape]) -> list[Labelled]:
    """Decision questions about a picture."""
    some = random.choice(shapes)
    how_many = random.choice(["How many shapes are there?", "How many shapes?"])
    labelled = [score(how_many, random.choice(COUNTS), len(shapes) - 1)]
    for look in (
        (some.colour, random.choice(KINDS)),
        random.choice([(some.colour, some.kind), random.choice(LOOKS)]),
    ):
        colour, kind = random.choice([look, look, look, look, (look[0], None), (None, look[1])])
        words = " ".join(filter(None, [colour, kind or "shape"]))
        labelled.append(
            noul(f"Is there {'an' if colour == 'orange' else 'a'} {words}?", bool(_find(shapes, colour, kind)))
        )
    if len(_find(shapes, kind=some.kind)) == 1:
        options = list(dict.fromkeys([some.colour, *random.sample(list(COLOURS), random.randint(2, len(COLOURS)))]))
        wording = f"What {random.choice(['colour', 'color'])} is the {some.kind}?"
        labelled.append(choice(wording, random.sample(options, len(options)), some.colour))
    if len(_find(shapes, some.colour)) == 1:
        labelled.append(choice(f"What is the {some.colour} shape?", random.sample(KINDS, len(KINDS)), some.kind))
    return labelled


def render(random: Random, shapes: list[Shape], size: Size, times: np.ndarray | list[float]) -> list[np.ndarray]:
    """Blur and noise stand in for other programs' drawing, and for resizing and compression."""
    height, width = size
    grey = random.choice([random.randint(0, 80), random.randint(190, 255), random.randint(190, 255)])
    ground = tuple(min(255, max(0, grey + random.randint(-15, 15))) for _ in range(3))
    blur, grain = random.random() < 0.25, random.choice([0, 0, 4, 12])
    frames = []
    for time in times:
        picture = Image.new("RGB", (width, height), ground)
        pen = ImageDraw.Draw(picture)
        for shape in shapes:
            if edges := shape.edges(time):
                top, bottom, left, right = (
                    edges[0] * height,
                    edges[1] * height - 1,
                    edges[2] * width,
                    edges[3] * width - 1,
                )
                if shape.kind == "triangle":
                    pen.polygon([(left, bottom), ((left + right) / 2, top), (right, bottom)], shape.fill)
                else:
                    (pen.ellipse if shape.kind == "circle" else pen.rectangle)((left, top, right, bottom), shape.fill)
        pixels = np.asarray(picture.filter(ImageFilter.BoxBlur(0.7)) if blur else picture)
        if grain:
            noise = _noise(grain)[random.randrange(4096) :][: math.prod(pixels.shape)].reshape(pixels.shape)
            pixels = np.minimum(pixels, 255 - noise) + noise
        frames.append(pixels)
    return frames


@cache
def _noise(grain: int) -> np.ndarray:
    return np.random.default_rng(0).integers(grain, size=1 << 20, dtype=np.uint8)
