"""Photos and clips, from new bytes to the response, beside the eager baseline: python -m benchmarks.media d3-edge

The baseline does what the checkpoints' runtime does: Pillow or OpenCV, transformers' processors, an image encoded
for each question and a video once. Its token ids and positions are made beforehand and not timed.
"""

import io
import random
import tempfile
from collections.abc import Sequence

import cv2
import numpy as np
import PIL.Image
import torch
from torch import nn
from transformers import Qwen2VLImageProcessor, Qwen3VLVideoProcessor

from benchmarks import measure, shapes, stock
from onepass import Model
from onepass.bench.footage import make_clip, make_photo
from onepass.bench.texts import short_questions
from onepass.media import Visual

PIXELS = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
IMAGE_PROCESSOR = Qwen2VLImageProcessor(size={"shortest_edge": 65536, "longest_edge": 1638400}, **PIXELS)


def stock_photo(photo: bytes, questions: int, _: Visual) -> dict[str, torch.Tensor]:
    return IMAGE_PROCESSOR([PIL.Image.open(io.BytesIO(photo)).convert("RGB")] * questions, return_tensors="pt")


def stock_clip(clip: bytes, _: int, visual: Visual) -> dict[str, torch.Tensor]:
    frames = []
    with tempfile.NamedTemporaryFile() as file:
        file.write(clip)
        file.flush()
        capture = cv2.VideoCapture(file.name, cv2.CAP_FFMPEG)
        for number in range(visual.frames[-1] + 1):
            capture.grab()
            if number in visual.frames:
                frames.append(cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB))
    processor = Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 200704 * len(frames)}, **PIXELS)
    return processor([np.stack(frames)], do_sample_frames=False, return_tensors="pt")


def compare(model: Model, baseline: nn.Module, field: str, files: Sequence[bytes], questions: int) -> str:
    requests = [{"state": "See the file.", "questions": short_questions(questions), field: [f]} for f in files]
    ours = measure.median_ms(lambda request: model.system_one(**request), requests)

    [tree] = model.plan(requests[0]).trees
    [span] = (tree.prefix or tree.branches[0]).media()
    ids = torch.stack([stock.prompt_ids(tree.prefix, branch) for branch in tree.branches]).to(model.device)
    positions = torch.arange(ids.shape[1], device=model.device).expand(3, *ids.shape)

    def answer(file: bytes) -> None:
        inputs = (stock_photo if field == "images" else stock_clip)(file, questions, span.visual)
        on_device = {name: tensor.to(model.device) for name, tensor in inputs.items()}
        hidden = stock.hidden_states(baseline, ids, position_ids=positions, **on_device)
        model.engine.network.readout(hidden[:, -1].float()).tolist()

    eager = measure.median_ms(answer, files)
    return f"{questions} question(s), ms:  ours {ours:.1f}  eager {eager:.1f}  | {eager / ours:.2f}x as fast"


@torch.inference_mode()
def main() -> None:
    parser = shapes.make_parser(__doc__)
    parser.add_argument("--keyframe-intervals", type=int, nargs="*", default=[60, 250], help="one clip for each")
    arguments = parser.parse_args()
    random.seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in the checkpoints' runtime
    print(measure.machine(arguments.device))
    photos = [make_photo(seed) for seed in range(3)] * 5  # the caches are off, so a repeat is as new
    clips = {interval: [make_clip(0, keyframe_interval=interval)] * 5 for interval in arguments.keyframe_intervals}
    for shape in arguments.shapes:
        with shapes.build(shape, arguments) as model:
            baseline = stock.stock_model(shapes.ordinary_network(model), shapes.model_config(shape))
            for questions in (1, 4):
                print(shape, "1.6 MP JPEG,", compare(model, baseline, "images", photos, questions), flush=True)
            for interval, files in clips.items():
                result = compare(model, baseline, "videos", files, 1)
                print(shape, f"10 s 1080p clip, a keyframe in {interval},", result, flush=True)


if __name__ == "__main__":
    main()
