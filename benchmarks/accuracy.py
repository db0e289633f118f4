"""How far BF16 is from FP32, for us and for transformers: python -m benchmarks.accuracy d3-edge d3-nano

The distance is the RMS gap over all 255 logits of each prompt, from transformers in FP32 on the same weights.
"""

import random

import numpy as np
import torch

from benchmarks import measure, shapes, stock
from onepass import Model

LENGTHS = (101, 128, 200, 333, 700, 1500)


def compare(model: Model) -> str:
    network = shapes.ordinary_network(model)
    baseline = stock.stock_model(network, shapes.model_config(model.name))
    plans = [model.plan(measure.text_requests(model, 2, tokens, 1)[0]) for tokens in LENGTHS]
    prompts = [(tree.prefix, branch) for plan in plans for tree in plan.trees for branch in tree.branches]
    ours = np.concatenate([rows for plan in plans for rows in model.submit(plan).result().values()])
    with stock.reference_delta_rule():
        theirs = np.concatenate([stock.text_logits(baseline, network, *prompt) for prompt in prompts])
        with stock.in_float32(baseline):
            exact = np.concatenate([stock.text_logits(baseline, network, *prompt) for prompt in prompts])
    our_gap, their_gap = (np.sqrt(np.mean((logits - exact) ** 2)) for logits in (ours, theirs))
    return f"{model.name}: ours {our_gap:.4f}  stock BF16 {their_gap:.4f}  | ratio {our_gap / their_gap:.2f}"


@torch.inference_mode()
def main() -> None:
    arguments = shapes.make_parser(__doc__).parse_args()
    random.seed(0)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in the checkpoints' runtime
    print(measure.machine(arguments.device))
    for shape in arguments.shapes:
        with shapes.build(shape, arguments) as model:
            print(compare(model), flush=True)
        del model
        measure.release_memory()


if __name__ == "__main__":
    main()
