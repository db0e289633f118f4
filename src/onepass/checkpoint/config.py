"""config.json and decision_config.json as records. Fields keep the checkpoints' own names."""

import math
from bisect import bisect_left
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Any

from onepass.checkpoint import files
from onepass.errors import CheckpointError
from onepass.quantization.config import Quantization, Unsupported

READOUT_ROWS = 255


@dataclass(frozen=True)
class TextConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layer_types: list[str]
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int
    rms_norm_eps: float
    max_position_embeddings: int
    rope_theta: float
    partial_rotary_factor: float
    mrope_section: list[int]


@dataclass(frozen=True)
class VisionConfig:
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_position_embeddings: int
    out_hidden_size: int
    rope_theta: float


@dataclass(frozen=True)
class DecisionConfig:
    codes: list[str]
    token_ids: list[int]
    attention_mode: str
    readout_dtype: str
    lists_questions: bool  # the header-v1 layout
    temperature: float
    max_questions: list[int]  # the temperature table: bounds on the number of questions,
    temperatures: list[float]  # and one more temperature than bounds
    max_length: int | None
    validated_length: int | None
    question_types: list[str]  # beyond choice, noul and score
    image_placements: list[str]
    box_calibration: list[tuple[float, float]]

    @property
    def reads_once(self) -> bool:
        return self.attention_mode == "prefix_bidir"

    def temperature_for(self, questions: int) -> float:
        return self.temperatures[bisect_left(self.max_questions, questions)]


@dataclass(frozen=True)
class Config:
    text: TextConfig
    vision: VisionConfig | None
    decision: DecisionConfig
    quantization: Quantization | None = None

    @classmethod
    def read(cls, folder: Path) -> "Config":
        with files.json_file(folder / files.CONFIG) as model:
            settings = _Settings(folder / files.CONFIG)
            settings.one_of(model, "model_type", "qwen3_5", required=True)
            quantization = _quantization(model.get("quantization_config"), settings)
            text = _text_config(model["text_config"], settings)
            vision = _vision_config(model["vision_config"], settings) if model.get("vision_config") else None
        with files.json_file(folder / files.DECISION_CONFIG) as decision:
            return cls(
                text, vision, _decision_config(decision, _Settings(folder / files.DECISION_CONFIG)), quantization
            )


@dataclass(frozen=True)
class _Settings:
    """Refuses the values of one file that would change the computation in a way that onepass does not implement."""

    path: Path

    def require(self, holds: object, field: str, rule: str) -> None:
        if not holds:
            raise CheckpointError(
                f"{self.path}: `{field}` must be {rule}. Restore the file, or look for a newer onepass."
            )

    def one_of(self, source: dict[str, Any], field: str, *allowed: Any, required: bool = False) -> Any:
        """The field's value. The first allowed one is its default."""
        value = source[field] if required else source.get(field, allowed[0])
        self.require(value in allowed, field, f"{' or '.join(map(repr, allowed))}, not {value!r}")
        return value

    def pick(self, record: type, source: dict[str, Any]) -> dict[str, Any]:
        for field in fields(record):
            if field.type in (int, float):
                value = source[field.name]
                self.require(_positive(value) and isinstance(value, int | field.type), field.name, "a positive number")
        return {field.name: source[field.name] for field in fields(record)}


def _positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def _rising(values: list[Any]) -> bool:
    return all(low < high for low, high in pairwise(values))


def _quantization(described: dict[str, Any] | None, settings: _Settings) -> Quantization | None:
    try:
        return Quantization.parse(described) if described else None
    except Unsupported as error:
        field, rule = error.args
        raise CheckpointError(
            f"{settings.path} describes a quantized package of a kind that onepass does not run: "
            f"`{field}` in `quantization_config` must be {rule}."
        ) from None


def _text_config(text: dict[str, Any], settings: _Settings) -> TextConfig:
    rope = text["rope_parameters"]
    settings.one_of(text, "hidden_act", "silu")
    settings.one_of(text, "attention_bias", False)
    settings.one_of(rope, "rope_type", "default")
    kinds = {"linear_attention", "full_attention"}
    settings.require(text["layer_types"] and kinds.issuperset(text["layer_types"]), "layer_types", f"among {kinds}")
    return TextConfig(**settings.pick(TextConfig, text | rope))


def _vision_config(vision: dict[str, Any], settings: _Settings) -> VisionConfig:
    fixed = {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "in_channels": 3}
    for field, value in (fixed | {"hidden_act": "gelu_pytorch_tanh", "deepstack_visual_indexes": []}).items():
        settings.one_of(vision, field, value)
    rope = {"rope_theta": 10000.0} | vision.get("rope_parameters", {})
    return VisionConfig(**settings.pick(VisionConfig, vision | rope))


def _decision_config(decision: dict[str, Any], settings: _Settings) -> DecisionConfig:
    settings.one_of(decision, "format_version", 1, required=True)
    settings.one_of(decision, "prompt", "d3")
    settings.one_of(decision, "pooling", "last")
    for field in ("codes", "token_ids"):
        settings.require(len(set(decision[field])) == READOUT_ROWS, field, f"{READOUT_ROWS} distinct entries")
    for field in ("max_length", "validated_length"):
        settings.require(not decision.get(field) or _positive(decision[field]), field, "null or a positive number")

    temperature = decision.get("temperature", 1.0)
    settings.require(_positive(temperature), "temperature", "a positive number")
    table = decision.get("temperature_by_questions") or {"max_questions": [], "temperature": [temperature]}
    bounds, temperatures = table["max_questions"], table["temperature"]
    settings.require(
        len(table) == 2
        and len(temperatures) == len(bounds) + 1
        and all(map(_positive, [*bounds, *temperatures]))
        and all(isinstance(bound, int) for bound in bounds)
        and _rising(bounds),
        "temperature_by_questions",
        "rising whole `max_questions` bounds and one more positive `temperature` than bounds",
    )

    features = decision.get("systemone") or {}
    knots = features.get("box_calibration") or decision.get("box_calibration") or [(0, 0), (1, 1)]
    calibration = [(float(raw), float(calibrated)) for raw, calibrated in knots]
    settings.require(calibration == sorted(calibration), "box_calibration", "in rising order")
    return DecisionConfig(
        codes=decision["codes"],
        token_ids=decision["token_ids"],
        attention_mode=settings.one_of(
            decision, "attention_mode", "causal", "noncausal_full_attention", "prefix_bidir"
        ),
        readout_dtype=settings.one_of(decision, "readout_dtype", "float32", "bfloat16"),
        lists_questions=settings.one_of(decision, "prompt_layout", None, "header-v1") is not None,
        temperature=temperature,
        max_questions=bounds,
        temperatures=temperatures,
        max_length=decision.get("max_length") or None,
        validated_length=decision.get("validated_length") or None,
        question_types=list(features.get("question_types", [])),
        image_placements=list(features.get("image_placements", ["state"])),
        box_calibration=calibration,
    )
