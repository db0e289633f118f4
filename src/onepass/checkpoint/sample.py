"""The small trained checkpoint that comes with the package."""

from pathlib import Path

NAME = "sample"
FOLDER = Path(__file__).parent.parent / NAME
CAVEAT = (
    "`sample` is no general model. It knows short English bank and hotel messages, with the questions it was trained "
    "on, and coloured circles, squares and triangles on a plain ground. On anything else its answers mean nothing."
)
