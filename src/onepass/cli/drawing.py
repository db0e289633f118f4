"""`onepass ask --draw`: choosing what to draw on, before anything is computed."""

from pathlib import Path
from typing import Any

from onepass.draw import check_destination, draw_boxes, draw_tracks
from onepass.errors import OnepassError
from onepass.media.pictures import Picture
from onepass.prompt.planner import Asked, Plan
from onepass.request.questions import Location


class Drawing:
    def __init__(self, plan: Plan, out: Path) -> None:
        self._request, self._out = plan.request, out
        located = {
            name: asked.views[0].target  # None in a video
            for name, asked in plan.questions.items()
            if isinstance(asked, Asked) and isinstance(asked.question, Location)
        }
        if not located:
            causes = "".join(f"; {name}: {error}" for name, error in plan.errors.items())
            raise OnepassError(f"--draw needs a box or track question that can be answered{causes}")
        targets = {target and target.visual for target in located.values()}
        if len(targets) > 1:
            raise OnepassError("--draw writes one file, but the questions refer to different pictures or clips")
        self._names, self._target = list(located), targets.pop()
        check_destination(out, video=self._target is None)
        for medium in (*plan.request.images, *plan.request.videos, *plan.request.assets.values()):
            if out.exists() and isinstance(medium, str | Path) and Path(medium).resolve() == out.resolve():
                raise OnepassError(f"--draw would overwrite the input {medium}")

    def save(self, response: dict[str, Any]) -> None:
        answers = {name: answer for name in self._names if "error" not in (answer := response["answers"][name])}
        if self._target and isinstance(self._target.origin, Picture):
            draw_boxes(self._target.origin.read(), answers, self._out)
        else:
            draw_tracks(self._request.videos[0], answers, self._out)
