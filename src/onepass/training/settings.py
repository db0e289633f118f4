"""What a user may choose about a run."""

import math
from dataclasses import dataclass

from onepass.errors import OnepassError

# The peak learning rate of each method at a hidden size of 2,048. A wider network's updates add up over more inputs,
# so the default falls in proportion.
METHODS = {"readout": 1e-4, "lora": 2e-4, "full": 1e-5}
METHOD_WIDTH = 2048


@dataclass(frozen=True)
class Settings:
    """These decide the result, so a run resumes only with the same ones."""

    method: str = "lora"
    rank: int = 16
    epochs: int = 3
    batch_size: int = 16  # rows a step, over all processes
    learning_rate: float | None = None
    validation_share: float = 0.1
    shuffle_options: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        for holds, rule in (
            (self.method in METHODS, f"the method must be one of {', '.join(METHODS)}"),
            (min(self.rank, self.epochs, self.batch_size) >= 1, "the rank, epochs and batch size must be at least 1"),
            (self.learning_rate is None or 0 < self.learning_rate < math.inf, "the learning rate must be above 0"),
            (0 <= self.validation_share < 1, "the validation share must be from 0 to below 1"),
            (0 <= self.seed < 2**63, "the seed must be from 0 to below 2^63"),
        ):
            if not holds:
                raise OnepassError(rule)

    def peak_rate(self, hidden_size: int) -> float:
        return self.learning_rate or METHODS[self.method] * METHOD_WIDTH / hidden_size


@dataclass(frozen=True)
class Resources:
    """These trade speed for memory and safety, and may change when a run resumes."""

    device: str = "auto"
    dtype: str = "auto"
    pass_tokens: int = 4096
    checkpointing: bool = True
    save_seconds: float = 120.0

    def __post_init__(self) -> None:
        if self.pass_tokens < 1 or not self.save_seconds >= 0:
            raise OnepassError("a pass needs at least 1 token, and the time between saves cannot be negative")
