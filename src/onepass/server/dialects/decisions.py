"""`/v1/decisions`, a path that OpenAI's format and the publisher's share."""

from onepass.server.bodies import Body
from onepass.server.dialects import Call, openai, system_one


def by_shape(body: Body) -> Call:
    if "state" not in body.document and ("input" in body.document or isinstance(body.document.get("questions"), list)):
        return openai.decisions(body)
    call = system_one.single(body)
    call.errors_in_place = True
    return call
