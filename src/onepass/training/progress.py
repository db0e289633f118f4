"""How far a run has come, kept in a file beside its output so that a killed run can go on."""

import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onepass.errors import OnepassError
from onepass.training.trainer import Trainer


@dataclass
class Progress:
    run: dict[str, Any]  # all that decides the result
    step: int = 0
    validation_losses: list[float] = field(default_factory=list)  # before training, then after each epoch
    best_weights: dict[str, Tensor] = field(default_factory=dict)  # of the epoch with the lowest of those

    @property
    def best_epoch(self) -> int:
        return min(range(1, len(self.validation_losses)), key=self.validation_losses.__getitem__)

    def save(self, path: Path, trainer: Trainer) -> None:
        """The earlier file stays until this one is whole and on disk."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.partial")
        with draft.open("wb") as file:
            torch.save({"progress": vars(self), "trainer": trainer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)

    @classmethod
    def resume(cls, path: Path, run: dict[str, Any], trainer: Trainer) -> "Progress":
        """A fresh start if there is no such file."""
        if not path.exists():
            return cls(run)
        try:
            saved = torch.load(path, "cpu", weights_only=True)
            progress = cls(**saved["progress"])
        except (RuntimeError, pickle.UnpicklingError, EOFError, OSError, LookupError, TypeError, ValueError):
            raise OnepassError(f"{path} cannot be read as an unfinished run. Remove it to start again.") from None
        if changed := [name.replace("_", " ") for name in run if run[name] != progress.run.get(name)]:
            raise OnepassError(
                f"{path} holds an unfinished run that differs in its {', '.join(changed)}. "
                "Repeat that run's command, choose another output folder, or remove the file to start again."
            )
        trainer.load_state_dict(saved["trainer"])
        return progress
