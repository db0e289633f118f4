"""The wire formats. Each is a function from a body to a `Call`: requests of the Python API, and how to word a reply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onepass.data.requests import misspelling_of
from onepass.server.faults import Location, invalid

if TYPE_CHECKING:
    from onepass.server.bodies import Body

Json = dict[str, Any]

CONTENT_FIELDS = frozenset({"state", "input", "images", "videos", "audio", "assets", "instructions", "description"})
_KIND_NAMES = {str: "a string", dict: "an object", list: "a list", bool: "true or false", int: "a number"}


@dataclass(slots=True)
class Call:
    model: str | None
    requests: dict[tuple[str, ...], Json]  # by where each stands in the body
    reply: Callable[[list[Json]], Json]  # from their responses, in order
    errors_in_place: bool = False  # otherwise a failed question fails the call
    deadline_seconds: float | None = None
    return_meta: bool = False


Dialect = Callable[["Body"], Call]


def refuse_lost_content(fields: Json, known: frozenset[str], location: Location) -> None:
    """Unknown fields are ignored, as the standard says, unless the caller clearly meant the model to see one."""
    if known.issuperset(fields):
        return
    for name in fields.keys() - known:
        meant = misspelling_of(name, known - {"model", "type", "name"} | CONTENT_FIELDS)
        if meant and fields[name] not in (None, "", [], {}):
            advice = f"rename it to `{meant}`" if meant in known else f"the fields here are {', '.join(sorted(known))}"
            raise invalid((*location, name), f"would be ignored; {advice}")


def expect(value: object, location: Location, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise invalid(location, "must be " + " or ".join(_KIND_NAMES[kind] for kind in kinds if kind in _KIND_NAMES))
    return value


def required(fields: Json, name: str, location: Location, *kinds: type) -> Any:
    if type(value := fields.get(name)) in kinds:
        return value
    if name not in fields:
        raise invalid((*location, name), "is required")
    return expect(value, (*location, name), *kinds)


def optional(fields: Json, name: str, location: Location, *kinds: type) -> Any:
    return None if fields.get(name) is None else required(fields, name, location, *kinds)
