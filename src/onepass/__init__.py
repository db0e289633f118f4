"""Run the Decision 3.0 models: a state and typed questions in, probabilities out, in one forward pass."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onepass.errors import CheckpointError, EngineError, OnepassError, RequestError

if TYPE_CHECKING:
    from onepass.api import Model
    from onepass.loading import load
    from onepass.media import Frames, MediaLimits

__all__ = ["CheckpointError", "EngineError", "Frames", "MediaLimits", "Model", "OnepassError", "RequestError", "load"]

# These import PyTorch, which takes seconds, so they wait until they are used.
_HOMES = {"load": "loading", "Model": "api", "Frames": "media", "MediaLimits": "media"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onepass' has no attribute {name!r}")
    return getattr(import_module(f"onepass.{_HOMES[name]}"), name)
