"""Many questions, a cached photo and a long document, on a GPU: python -m benchmarks.read_once d3-turbo"""

import random

import torch

from benchmarks import measure, shapes
from onepass import Model
from onepass.bench.footage import make_photo
from onepass.bench.texts import short_questions

MEMORY_BYTES = 78e9  # what PyTorch may take, so that a larger card shows what fits in 80 GB


def run(model: Model, long_tokens: int) -> None:
    def ask(photo: bytes, questions: int) -> None:
        model.system_one(state="See the photo.", questions=short_questions(questions), images=[photo])

    card = torch.cuda.get_device_properties(model.device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, MEMORY_BYTES / card))
    photos = [make_photo(seed) for seed in range(4)]
    print(f"255 questions on a new 1.6 MP photo: {measure.median_ms(lambda new: ask(new, 255), photos, 1):.0f} ms")
    print(f"1 new question on a cached photo: {measure.median_ms(lambda seen: ask(seen, 1), photos[-1:] * 20):.1f} ms")
    requests = measure.text_requests(model, 1, long_tokens, 1)
    torch.cuda.reset_peak_memory_stats()
    ms = measure.median_ms(lambda request: model.system_one(**request, long_context=True), requests, 0)
    print(f"{long_tokens:,} tokens: {ms / 1000:.1f} s, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB in use at most")


def main() -> None:
    parser = shapes.make_parser(__doc__)
    parser.add_argument("--long-tokens", type=int, default=131072)
    arguments = parser.parse_args()
    random.seed(0)
    print(measure.machine(arguments.device))
    for shape in arguments.shapes:
        with shapes.build(shape, arguments, caches=True) as model:
            run(model, arguments.long_tokens)


if __name__ == "__main__":
    main()
