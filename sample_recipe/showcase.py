"""Draw the picture and the clip of the playground and the demo: python -m sample_recipe.showcase"""

from random import Random

import numpy as np
from PIL import Image

from onepass import Frames
from onepass.cli.demo import EXAMPLES
from sample_recipe.held_out import FPS, save_clip
from sample_recipe.shapes import COLOURS, Shape, Size, render

PICTURE, FRAME, SECONDS = (384, 512), (256, 320), 6
PLAIN_GROUND = 5  # a seed that gives a light ground, and neither blur nor noise


def shape(
    size: Size, name: str, side: float, start: tuple[float, float], velocity: tuple[float, float] = (0, 0),
    hidden: range = range(0),
) -> Shape:  # fmt: skip
    colour, kind = name.split()
    return Shape(colour, kind, COLOURS[colour], (side, side * size[0] / size[1]), start, velocity, hidden)


def main() -> None:
    still = [
        shape(PICTURE, "red circle", 0.3, (0.55, 0.62)),
        shape(PICTURE, "red square", 0.26, (0.14, 0.1)),
        shape(PICTURE, "blue triangle", 0.36, (0.52, 0.2)),
    ]
    Image.fromarray(render(Random(PLAIN_GROUND), still, PICTURE, [0])[0]).save(EXAMPLES / "shapes.png", optimize=True)
    moving = [
        shape(FRAME, "green square", 0.28, (0.1, 0.03), (0.04, 0.12), hidden=range(3, 4)),
        shape(FRAME, "orange circle", 0.3, (0.62, 0.7), (0.01, -0.11)),
    ]
    frames = render(Random(PLAIN_GROUND), moving, FRAME, np.arange(SECONDS * FPS) / FPS)
    save_clip(Frames(frames, FPS), EXAMPLES / "shapes.webm", "libvpx-vp9")


if __name__ == "__main__":
    main()
