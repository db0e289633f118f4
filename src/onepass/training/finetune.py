"""A whole run: from a checkpoint and labelled rows to a new checkpoint."""

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from tqdm import tqdm

from onepass.checkpoint import files
from onepass.checkpoint.manifest import Manifest, sha256
from onepass.checkpoint.weights import load_network
from onepass.checkpoint.writing import check_destination, write_checkpoint
from onepass.errors import OnepassError
from onepass.loading import choose_device, choose_dtype
from onepass.model.network import Network
from onepass.training import lora
from onepass.training.kernels import training_kernels
from onepass.training.learner import Learner
from onepass.training.lessons import Lessons
from onepass.training.progress import Progress
from onepass.training.settings import Resources, Settings
from onepass.training.trainer import Trainer

WARM_UP_SHARE = 0.06
QUIET_SECONDS = 30  # between progress lines that go to a file


def finetune(
    source: Path, data: Path, out: Path, settings: Settings, resources: Resources, validation: Path | None = None
) -> dict[str, Any] | None:
    """Returns a summary in the process that wrote the checkpoint, and None in the others."""
    check_destination(source, out)
    if manifest := Manifest.read(source):
        manifest.check(source)
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = _own_device(resources.device)
    dtype = choose_dtype(resources.dtype, device)
    lessons = Lessons(source, data, validation, settings, resources.pass_tokens, slice(rank, None, processes))
    run = asdict(settings) | {"model": _identity(source), "data": sha256(data)}
    run["validation_data"] = validation and sha256(validation)
    record = out.resolve().with_name(f"{out.resolve().name}.resume")

    try:
        network = load_network(source, lessons.config, device, torch.float32 if settings.method == "full" else dtype)
        trainer = make_trainer(network, settings, dtype, lessons.has_media)
        if resources.checkpointing:
            trainer.learner.recompute_layers()
        progress = Progress.resume(record, run, trainer)
        with _meeting(processes, device):
            _train(trainer, lessons, progress, settings, resources.save_seconds, None if rank else record)
    except torch.OutOfMemoryError:
        raise OnepassError(
            f"training does not fit in the free memory of {device}. "
            "Lower --pass-tokens, use --method lora or readout, or choose a smaller model."
        ) from None
    if rank:
        return None

    if progress.best_weights:
        trainer.load_weights(progress.best_weights)
    lora.merge(network.language_model)
    tensors = None if settings.method == "readout" else network.checkpoint_tensors()
    write_checkpoint(source, out, tensors=tensors, readout=network.readout.weight)
    record.unlink(missing_ok=True)
    return {
        "out": str(out),
        "training_rows": len(lessons.training),
        "validation_rows": len(lessons.validation),
        "trained_parameters": sum(weight.numel() for weight in trainer.weights.values()),
        "steps": progress.step,
        "validation_losses": progress.validation_losses,
        "kept_epoch": progress.best_epoch if lessons.validation else settings.epochs,
    }


def make_trainer(network: Network, settings: Settings, dtype: torch.dtype, has_media: bool = False) -> Trainer:
    """Makes the method's weights trainable. They are FP32 in every method."""
    text = network.config.text
    learner = Learner(network, training_kernels(text, network.device, dtype), dtype)
    torch.manual_seed(settings.seed)  # so that all processes start alike
    if settings.method == "lora":
        lora.attach(network.language_model, settings.rank)
    else:
        network.readout.requires_grad_()
    if settings.method == "full":
        (network if has_media else network.language_model).requires_grad_()
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    rate = settings.peak_rate(text.hidden_size)
    return Trainer(learner, [torch.optim.AdamW(weights, rate, weight_decay=0, fused=True)])


def _train(
    trainer: Trainer, lessons: Lessons, progress: Progress, settings: Settings, save_seconds: float, record: Path | None
) -> None:
    """Only the process with a `record` saves and reports."""
    total, losses = settings.epochs * lessons.epoch_steps, progress.validation_losses
    warm_up, saved = math.ceil(WARM_UP_SHARE * total), time.monotonic()
    interval = 0.1 if sys.stderr.isatty() else QUIET_SECONDS
    with tqdm(total=total, initial=progress.step, unit="step", disable=not record, mininterval=interval) as bar:
        if record and progress.step:
            bar.write(f"Resuming from {record}, at step {progress.step:,}", sys.stderr)
        if lessons.validation and not losses:
            losses.append(trainer.evaluate(lessons.validation_batches()))
        while progress.step < total:
            epoch, first = divmod(progress.step, lessons.epoch_steps)
            for batches in lessons.steps(epoch, first):
                rate = min((progress.step + 1) / warm_up, (total - progress.step) / (total - warm_up + 1))
                loss = _finite(float(trainer.step(batches, rate)), progress.step + 1)
                progress.step += 1
                if lessons.validation and progress.step % lessons.epoch_steps == 0:
                    losses.append(_finite(trainer.evaluate(lessons.validation_batches()), progress.step))
                    if record and progress.best_epoch == epoch + 1:
                        progress.best_weights = trainer.copy_weights()
                if record and (progress.step == total or time.monotonic() - saved >= save_seconds):
                    progress.save(record, trainer)
                    saved = time.monotonic()
                figures = {"epoch": epoch + 1, "loss": loss} | ({"validation": losses[-1]} if losses else {})
                bar.set_postfix(figures, refresh=False)
                bar.update()


def _finite(loss: float, step: int) -> float:
    if not math.isfinite(loss):
        raise OnepassError(f"the loss or its gradient is not finite at step {step}. Try a lower --learning-rate.")
    return loss


def _identity(source: Path) -> list[str | int]:
    """Enough to tell one model from another without reading gigabytes."""
    hashed = [files.MANIFEST, *files.ALWAYS_READ]
    sizes = [(source / name).stat().st_size for name in files.weight_files(source)]
    return [*(sha256(source / name) for name in hashed if (source / name).exists()), *sizes]


def _own_device(name: str) -> torch.device:
    """Under a launcher, each process of a machine takes the GPU of its own number."""
    if name in ("auto", "cuda") and torch.cuda.is_available():
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if (device := choose_device(name)).type == "cuda":
        torch.cuda.set_device(device)
    return device


@contextmanager
def _meeting(processes: int, device: torch.device) -> Iterator[None]:
    """Join the other processes that torchrun or Accelerate started, as their environment describes."""
    if processes > 1:
        distributed.init_process_group(distributed.get_default_backend_for_device(device))
    try:
        yield
    finally:
        if processes > 1:
            distributed.destroy_process_group()
