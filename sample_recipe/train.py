"""Train the sample for a given time: python -m sample_recipe.train DATA --out FOLDER --seconds 240

FOLDER gets `checkpoint/` and the probes' weights. A later run goes on from them with --start FOLDER.
"""

import argparse
import math
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from onepass import MediaLimits
from onepass.checkpoint.config import Config
from onepass.checkpoint.weights import load_network
from onepass.checkpoint.writing import check_destination, write_checkpoint
from onepass.data import Row
from onepass.loading import choose_device, choose_dtype
from onepass.model.network import Network
from onepass.prompt.planner import Planner
from onepass.prompt.vocabulary import Vocabulary
from onepass.training.batch import Batch
from onepass.training.examples import Example, fill_passes
from onepass.training.kernels import PLAIN_TRAINING
from onepass.training.trainer import Trainer
from sample_recipe import blank, shapes
from sample_recipe.messages import Messages
from sample_recipe.probes import Labeller, Labels, ProbedLearner

QUERIES, TURNS, PICTURES, CLIPS = 192, 72, 64, 28  # a step, at the smallest sizes
WARM_UP_STEPS = 40
REPORT_SECONDS = 10
CHECKPOINT, PROBES = "checkpoint", "probes.safetensors"


class World(IterableDataset):
    """Endless steps, each one pass. A step has one size of picture and one of frame, which keeps its groups few."""

    def __init__(self, source: Path, messages: Messages, scale: float) -> None:
        self.messages, self.scale, self.config = messages, scale, Config.read(source)
        vocabulary = Vocabulary(source, self.config)
        self.planner = Planner(self.config, vocabulary, MediaLimits(), max_length=None)
        self.labeller = Labeller(messages.intents, vocabulary.literal(*blank.LISTED_CODES).tolist())

    def __iter__(self) -> Iterator[tuple[Batch, Labels, Tensor]]:
        random = Random(torch.initial_seed())  # each worker has its own
        while True:
            drawn: list[tuple[Row, list[shapes.Shape]]]
            drawn = [(self.messages.draw_query(random), []) for _ in self._times(QUERIES)]
            drawn += [(self.messages.draw_turn(random), []) for _ in self._times(TURNS)]
            for draw, count, sizes in (
                (shapes.draw_picture, PICTURES, shapes.PICTURE_SIZES),
                (shapes.draw_clip, CLIPS, shapes.FRAME_SIZES),
            ):
                size = random.choice(sizes)
                drawn += [draw(random, size) for _ in self._times(count * math.prod(sizes[0]) / math.prod(size))]
            cases = [(Example.of(row, self.planner, self.config), shown) for row, shown in drawn]
            examples = [example for example, _ in cases]
            [packing] = fill_passes(examples, pass_tokens=1 << 30)
            yield Batch.pack(packing, examples, self.config), *self.labeller.label(packing, cases)

    def _times(self, count: float) -> range:
        return range(math.ceil(count * self.scale))


def optimizers(learner: ProbedLearner) -> list[torch.optim.Optimizer]:
    """Muon for the projections, and AdamW for the rest."""
    network = learner.network
    assert network.visual
    linears = [
        module for module in network.modules() if isinstance(module, nn.Linear) and module is not network.readout
    ]
    groups: list[dict[str, Any]] = [
        {"params": [network.language_model.embed_tokens.weight], "lr": 1e-2, "weight_decay": 0.05},
        {"params": [network.visual.patch_embed.proj.weight], "lr": 4e-4},
        {"params": [network.readout.weight], "lr": 1e-3},
    ]
    matrices = [linear.weight for linear in linears]
    placed = {*matrices, *(group["params"][0] for group in groups)}
    groups.append({"params": [weight for weight in learner.parameters() if weight not in placed], "lr": 4e-3})
    return [
        torch.optim.Muon(matrices, lr=0.012, weight_decay=0.1),
        torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True),
    ]


def train(source: Path, messages: Messages, arguments: argparse.Namespace) -> None:
    check_destination(source, arguments.out / CHECKPOINT)
    world, device = World(source, messages, arguments.scale), choose_device(arguments.device)
    steps = iter(DataLoader(world, batch_size=None, num_workers=arguments.workers, pin_memory=device.type == "cuda"))
    if arguments.start:
        network = load_network(source, world.config, device, torch.float32)
    else:
        blank.initialise(network := Network.allocate(world.config, device, torch.float32))
    learner = ProbedLearner(
        network.requires_grad_(), PLAIN_TRAINING, choose_dtype("auto", device), world.labeller.widths
    )
    if arguments.start:
        learner.probes.load_state_dict(load_file(arguments.start / PROBES))
    trainer = Trainer(learner, optimizers(learner))

    began, reported, tokens, sound = time.monotonic(), 0.0, 0, trainer.copy_weights()
    try:
        for step, (batch, learner.labels, learner.tasks) in enumerate(steps, 1):
            left = 1 - (elapsed := time.monotonic() - began) / arguments.seconds
            loss = trainer.step([batch], max(0, min(1, step / WARM_UP_STEPS, left / max(arguments.cooldown, 1e-9))))
            tokens += batch.capacity.tokens
            if left <= 0 or elapsed > reported + REPORT_SECONDS:
                if not loss.isfinite():
                    raise SystemExit("the loss is not finite; the weights of the last report are kept")
                figures = ", ".join(f"{name} {value:.2f}" for name, value in learner.report.items())
                print(f"{elapsed:.0f} s, step {step}, {tokens / 1e6:.1f}M tokens: {figures}", flush=True)
                reported, sound = elapsed, trainer.copy_weights()
            if left <= 0:
                break
    finally:
        trainer.load_weights(sound)
        tensors, readout = network.checkpoint_tensors(), network.readout.weight
        write_checkpoint(source, arguments.out / CHECKPOINT, tensors=tensors, readout=readout, model_name="sample")
        save_file(learner.probes.state_dict(), arguments.out / PROBES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder that holds banking77/ and nlupp/")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--start", type=Path, help="an earlier run's folder")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument(
        "--cooldown", type=float, default=0.7, help="the last share of the time, as the rate falls to 0"
    )
    parser.add_argument("--seed", type=int, default=0, help="give each run of a series its own")
    parser.add_argument("--scale", type=float, default=1, help="of a step's size")
    parser.add_argument("--workers", type=int, default=max(0, (os.cpu_count() or 1) - 3))
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the workers already fill the cores
    torch.multiprocessing.set_sharing_strategy("file_system")  # the default asks a busy worker for every tensor
    torch.manual_seed(arguments.seed)
    torch.backends.cuda.matmul.allow_tf32 = True
    messages = Messages(arguments.data, "train")
    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.start:
            blank.describe(Path(scratch), messages)
        train(arguments.start / CHECKPOINT if arguments.start else Path(scratch), messages, arguments)


if __name__ == "__main__":
    main()
