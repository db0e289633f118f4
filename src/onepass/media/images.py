"""An opened image, and what the tower sees of it."""

from dataclasses import dataclass

from onepass.media.geometry import fit_image, fit_letterbox
from onepass.media.limits import Gate, MediaLimits
from onepass.media.pictures import ImageInput, Picture, open_picture
from onepass.media.visual import Visual


@dataclass(frozen=True)
class Letterbox:
    """A strip centred on grey. `content` is the strip's top, bottom, left and right, as fractions of the whole."""

    visual: Visual
    content: tuple[float, float, float, float]


class Image:
    def __init__(self, picture: Picture) -> None:
        fitted, padded = fit_image(picture.size), fit_letterbox(picture.size)
        self.visual = Visual(picture, picture.digest, fitted)
        self._letterbox = None
        if padded != fitted:
            top, left = ((outer - inner) / 2 / outer for outer, inner in zip(padded, fitted, strict=True))
            self._letterbox = Letterbox(Visual(picture, picture.digest, padded), (top, 1 - top, left, 1 - left))

    def letterbox(self) -> Letterbox | None:
        """What a Box question sees in place of a very wide or tall picture; None for any other."""
        return self._letterbox


def open_image(medium: ImageInput, name: str, limits: MediaLimits) -> Image:
    """Checks and hashes an image. `name` is what errors call it, such as `images[0]`."""
    return Image(open_picture(medium, Gate("image", name, limits)))
