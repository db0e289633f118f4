"""A request's media, opened from their headers, and which of them each question sees."""

from dataclasses import dataclass
from functools import cached_property

from onepass.errors import QuestionError, RequestError
from onepass.media import Image, Letterbox, MediaLimits, Visual, open_image, open_video
from onepass.prompt.composer import Front
from onepass.request import Request, asset_name
from onepass.request.questions import Location
from onepass.request.text import OPEN, split_images

MAX_VIDEO_TOKENS = 16384


@dataclass(frozen=True, slots=True)
class View:
    """What one prompt is shown."""

    front: Front
    moment: float | None = None  # the time in a video that it asks about
    target: Image | None = None  # the image that a Box refers to,
    letterbox: Letterbox | None = None  # and what is shown in its place if it is a thin strip


class Scene:
    def __init__(self, request: Request, limits: MediaLimits) -> None:
        self._request, self._limits = request, limits
        self._assets: dict[str, Image] = {}
        self._letterboxes: dict[Visual, Letterbox | None] = {}
        self._images = [open_image(image, f"images[{i}]", limits) for i, image in enumerate(request.images)]
        self._images += map(self._asset, request.state_assets)
        self._videos = [open_video(video, f"videos[{i}]", limits) for i, video in enumerate(request.videos)]
        self._stills = tuple(image.visual for image in self._images)

    @cached_property
    def plain(self) -> View:
        """The images, then the plain sample of each video."""
        samples = [video.sample() for video in self._videos]
        if (tokens := sum(sample.tokens for sample in samples)) > MAX_VIDEO_TOKENS:
            raise RequestError(
                f"the videos take {tokens:,} tokens, and a request may spend {MAX_VIDEO_TOKENS:,}", "video_tokens"
            )
        return View((*self._stills, *samples))

    def views(self, question: Location) -> list[View]:
        """One view for a Box, and one per moment for a Track."""
        if not question.in_video:
            return [self._box_view(question)]
        if len(self._videos) != 1:
            raise QuestionError(
                f"this {question.type} needs exactly one video, and the request has {len(self._videos)}",
                "video_target_ambiguous" if self._videos else "video_needed",
            )
        windows = self._videos[0].windows(question.rate)
        moments = [(time, window) for window in windows for time in window.times or ()]
        if (at := question.at) is not None:
            if at > moments[-1][0] + 1:
                raise QuestionError(f"`at` is {at} s, past the end of the {self._videos[0].seconds:.1f} s video")
            moments = [min(moments, key=lambda moment: abs(moment[0] - at))]
        return [View((*self._stills, window), time) for time, window in moments]

    def place_images(self, text: str, view: View) -> list[str | Visual]:
        """A prompt's body, with the images that its markers stand for."""
        if OPEN not in text:
            return [text]
        references, pieces = split_images(text)
        parts: list[str | Visual] = [pieces[0]]
        for reference, piece in zip(references, pieces[1:], strict=True):
            image = self._question_asset(reference)
            parts += [view.letterbox.visual if view.letterbox and image is view.target else image.visual, piece]
        return parts

    def _box_view(self, question: Location) -> View:
        references = split_images(question.instructions)[0]
        candidates = {image.visual: image for image in list(map(self._question_asset, references)) or self._images}
        if not candidates:
            advice = "; for a video, give `at`" if self._videos else ""
            raise QuestionError(f"a box needs an image, in the state or in its instructions{advice}", "box_needs_image")
        if len(candidates) > 1:
            raise QuestionError(
                f"a box could mean any of {len(candidates)} images; refer to exactly one asset in its instructions",
                "box_target_ambiguous",
            )
        [(visual, target)] = candidates.items()
        if visual not in self._letterboxes:
            self._letterboxes[visual] = target.letterbox()
        if not (letterbox := self._letterboxes[visual]):
            return View(self.plain.front, target=target)
        front = tuple(letterbox.visual if shown is visual else shown for shown in self.plain.front)
        return View(front, target=target, letterbox=letterbox)

    def _asset(self, reference: str) -> Image:
        if reference not in self._assets:
            self._assets[reference] = open_image(self._request.assets[reference], asset_name(reference), self._limits)
        return self._assets[reference]

    def _question_asset(self, reference: str) -> Image:
        try:
            return self._asset(reference)
        except RequestError as error:
            raise QuestionError(str(error)) from None
