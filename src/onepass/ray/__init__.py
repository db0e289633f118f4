"""Several replicas of a model, on Ray Serve and Ray Data. Ray routes, restarts and retries. See docs/deployment.md.

Ray reads some settings as it is imported, so `serving` and `batching` are imported only inside `cluster.connect`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onepass.ray.predictor import Predictor

__all__ = ["Predictor"]


def __getattr__(name: str) -> Any:
    if name != "Predictor":
        raise AttributeError(f"module 'onepass.ray' has no attribute {name!r}")
    from onepass.batch import require_extra

    require_extra()
    from onepass.ray.predictor import Predictor

    return Predictor
