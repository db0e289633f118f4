"""Serve a model over HTTP, with a playground."""

import argparse
import logging
import math
import os
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import onepass
from onepass.cli.options import add_model_arguments, load_model
from onepass.errors import OnepassError
from onepass.ray.options import add_ray_arguments, connect_to_ray, for_replicas, wants_ray
from onepass.server.settings import Limits, Settings

if TYPE_CHECKING:
    from onepass.api import Model

KEY_VARIABLE = "ONEPASS_API_KEY"
MAX_FRAME_RATE = 240  # with a video's duration, it bounds the frames to decode
ENGINE_OPTIONS = {
    "max_length": "tokens of one prompt (default: the checkpoint's limit)",
    "pass_tokens": "tokens that a pass is filled to; fewer shorten the wait behind it",
    "tower_cache_bytes": "memory for encoded images and videos; 0 turns the cache off",
    "prefix_cache_bytes": "memory for the states of a read-once model; 0 turns the cache off",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--host", default=Settings.host, help="the address to listen on (default %(default)s)")
    parser.add_argument("--port", type=int, default=Settings.port, help="0 picks a free one (default %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help=f"what callers must send; {KEY_VARIABLE} keeps it out of `ps`")
    parser.add_argument("--allow-unauthenticated", action="store_true", help="serve beyond loopback without a key")
    parser.add_argument("--alias", action="append", default=[], metavar="NAME", help="one more name for the model")
    parser.add_argument("--access-log", action="store_true", help="log each request's id, route, status and time")
    add_ray_arguments(parser)
    engine = parser.add_argument_group("engine")
    for name, meaning in ENGINE_OPTIONS.items():
        engine.add_argument(_flag(name), type=int, metavar="N", help=meaning)
    limits = parser.add_argument_group("limits")
    for limit in fields(Limits):
        meaning = f"{limit.metadata['help']} (default {limit.default:,})"
        limits.add_argument(_flag(limit.name), type=limit.type, default=limit.default, metavar="N", help=meaning)


def run(arguments: argparse.Namespace) -> int:
    from onepass.server.process import listen, serve, url_of

    settings, on_ray = _settings(arguments), wants_ray(arguments)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("onepass.server").setLevel(logging.INFO)
    logging.getLogger("onepass.access").setLevel(logging.INFO if arguments.access_log else logging.WARNING)

    if not on_ray:
        serve(partial(_load, arguments, settings.limits), settings)
        return 0
    with listen(settings) as listener:  # checks the address before Ray starts, and turns port 0 into a free one
        url, (host, port) = url_of(listener), listener.getsockname()[:2]
    with connect_to_ray(arguments) as replicas:
        from onepass.ray.serving import serve_on_ray

        load = partial(_load, for_replicas(arguments), settings.limits)
        serve_on_ray(load, replace(settings, host=host, port=port), url, replicas, arguments.access_log)
    return 0


def _load(arguments: argparse.Namespace, limits: Limits) -> "Model":
    media_limits = onepass.MediaLimits(
        image_pixels=limits.max_image_pixels,
        frame_pixels=limits.max_frame_pixels,
        video_seconds=limits.max_video_seconds,
        video_frames=math.ceil(limits.max_video_seconds * MAX_FRAME_RATE),
    )
    options = {name: getattr(arguments, name) for name in ENGINE_OPTIONS}
    return load_model(arguments, media_limits=media_limits, **options)


def _settings(arguments: argparse.Namespace) -> Settings:
    limits = {limit.name: getattr(arguments, limit.name) for limit in fields(Limits)}
    for name, value in limits.items():
        if not 0 < value < math.inf:
            raise OnepassError(f"{_flag(name)} must be a positive number, not {value}")
    if not 0 <= arguments.port <= 65535:
        raise OnepassError(f"--port must be from 0 to 65535, not {arguments.port}")
    key = os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    if key is not None and not (key := key.strip()):  # as a rule, a variable that was never set
        raise OnepassError(f"the API key is empty; give one, or leave out both --api-key and {KEY_VARIABLE}")
    hub_names = [] if Path(arguments.model).exists() else [arguments.model]
    return Settings(
        arguments.host, arguments.port, key, arguments.allow_unauthenticated, (*hub_names, *arguments.alias),
        Limits(**limits),
    )  # fmt: skip


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
