"""A LoRA step beside transformers with PEFT, on the same weights and tokens: python -m benchmarks.finetune d3-nano

A step is the forward and backward passes, clipping and AdamW, with rank 16 on every projection of the backbone.
Both sides use flash-linear-attention where it can train on this GPU, and their own plain DeltaNet otherwise.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import peft
import torch
from torch import nn

from benchmarks import measure, shapes, stock
from onepass.bench.texts import short_questions, words
from onepass.checkpoint.config import Config
from onepass.checkpoint.synthetic import random_network
from onepass.data import DecisionTarget, Row
from onepass.engine.packing import Packing
from onepass.model.network import Network
from onepass.prompt.planner import Planner
from onepass.training import lora
from onepass.training.batch import Batch
from onepass.training.examples import Example, fill_passes
from onepass.training.finetune import make_trainer
from onepass.training.kernels import PLAIN_TRAINING
from onepass.training.settings import Settings
from onepass.training.trainer import Trainer

SETTINGS = Settings(method="lora", rank=16)
Step = Callable[[Packing, Batch], object]


def make_pass(planner: Planner, config: Config, rows: int, tokens: int) -> tuple[Packing, Batch]:
    def example(count: int) -> Example:
        request = {"state": f"Note:{words(count)}", "questions": short_questions(1)}
        return Example.of(Row(1, request, {"q0": DecisionTarget((1, 0, 0))}), planner, config)

    examples = [example(tokens - example(0).plan.input_tokens) for _ in range(rows)]
    [packing] = fill_passes(examples, rows * tokens)
    return packing, Batch.pack(packing, examples, config)


def our_steps(trainer: Trainer) -> Iterator[Step]:
    """Without gradient checkpointing, then with it."""
    yield lambda _, batch: trainer.step([batch], 1.0)
    trainer.learner.recompute_layers()
    yield lambda _, batch: trainer.step([batch], 1.0)


def peft_steps(network: Network, shape: str) -> Iterator[Step]:
    backbone: Any = stock.stock_model(network, shapes.model_config(shape)).train().language_model
    linears = [name for name, module in backbone.named_modules() if isinstance(module, nn.Linear)]
    model = peft.get_peft_model(backbone, peft.LoraConfig(r=SETTINGS.rank, target_modules=linears))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 2e-4, fused=True)

    def step(packing: Packing, _: Batch) -> None:
        ids = torch.stack([stock.prompt_ids(None, branch) for branch in packing.branches]).to(network.device)
        with torch.autocast(network.device.type, torch.bfloat16):
            hidden = stock.hidden_states(model, ids)[:, -1]
        network.readout(hidden.float())[:, :3].log_softmax(1)[:, 0].mean().neg().backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    yield step
    backbone.gradient_checkpointing_enable({"use_reentrant": False})
    yield step


def report(name: str, steps: Iterator[Step], passes: list[tuple[Packing, Batch]], repeats: int) -> None:
    for mode, step in zip(("without checkpointing", "with checkpointing"), steps, strict=True):
        for packing, batch in passes:
            if on_gpu := torch.cuda.is_available():
                measure.release_memory()
                torch.cuda.reset_peak_memory_stats()
            ms = measure.median_ms(partial(step, packing), [batch] * (repeats + 1), warm_up=1)
            peak = f", peak {torch.cuda.max_memory_reserved() / 1e9:.1f} GB reserved" if on_gpu else ""
            size = f"{batch.prompts} x {batch.capacity.tokens // batch.prompts}"
            print(f"{name}, {size}, {mode}: {ms:.0f} ms{peak}", flush=True)


def main() -> None:
    parser = shapes.make_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=2048, help="a step, as one prompt and as prompts of 128")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    random.seed(0)
    print(f"{measure.machine(arguments.device)}, peft {peft.__version__}")
    for shape in arguments.shapes:
        config, planner = shapes.make_planner(shape, arguments.tokenizer)
        if config.decision.reads_once:
            parser.error(f"the baseline takes whole prompts, so {shape} cannot be compared")
        passes = [make_pass(planner, config, arguments.tokens // length, length) for length in (arguments.tokens, 128)]
        network = random_network(config, arguments.device, torch.bfloat16)
        trainer = make_trainer(network, SETTINGS, torch.bfloat16)
        plain = trainer.learner.kernels is PLAIN_TRAINING
        report(f"{shape} ours", our_steps(trainer), passes, arguments.repeats)
        del trainer
        lora.merge(network.language_model)
        with stock.reference_delta_rule() if plain else nullcontext():
            report(f"{shape} PEFT", peft_steps(network, shape), passes, arguments.repeats)


if __name__ == "__main__":
    main()
