"""The `quantization_config` of a compressed-tensors package, as a record."""

import re
from dataclasses import dataclass, replace
from typing import Any

FORMATS = {"fp8": "float-quantized", "int4": "pack-quantized", "nvfp4": "nvfp4-pack-quantized"}
NVFP4_BLOCK = 16
GATES = ("re:.*in_proj_a$", "re:.*in_proj_b$")  # DeltaNet's two narrow projections, which no scheme quantizes

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_FP4 = _FP8 | {
    "num_bits": 4,
    "strategy": "tensor_group",
    "group_size": NVFP4_BLOCK,
    "scale_dtype": "torch.float8_e4m3fn",
}
# What each scheme fixes of `weights` and of `input_activations`.
_ARGUMENTS: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = {
    "fp8": (_FP8 | {"strategy": "channel", "dynamic": False}, _FP8 | {"strategy": "token", "dynamic": True}),
    "int4": ({"num_bits": 4, "type": "int", "strategy": "group", "dynamic": False}, None),
    "nvfp4": (_FP4 | {"dynamic": False}, _FP4 | {"dynamic": "local"}),
}
_DEFAULTS = {"symmetric": True, "dynamic": False, "scale_dtype": _FP4["scale_dtype"]}


class Unsupported(Exception):
    """Its arguments are a field of the config and what that field must be."""


@dataclass(frozen=True)
class Quantization:
    scheme: str
    targets: tuple[str, ...]
    ignore: tuple[str, ...]
    group_size: int = 32  # this and `symmetric` are INT4's
    symmetric: bool = False

    @classmethod
    def of_large_projections(cls, scheme: str) -> "Quantization":
        return cls(scheme, ("Linear",), ("re:.*visual.*", *GATES))

    @classmethod
    def published(cls, scheme: str, group_size: int = 32) -> "Quantization":
        """The layers that the publisher's packages of this scheme quantize."""
        wide = ("re:.*in_proj_qkv$", "re:.*in_proj_z$") if scheme == "fp8" else ()
        large = cls.of_large_projections(scheme)
        return replace(large, ignore=large.ignore + wide, group_size=group_size)

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Quantization":
        _expect("quant_method", fields.get("quant_method"), "compressed-tensors")
        for field in ("kv_cache_scheme", "sparsity_config", "transform_config"):
            _expect(field, fields.get(field) or None, None)
        if not isinstance(fields["config_groups"], dict):
            raise Unsupported("config_groups", "an object")
        if len(fields["config_groups"]) != 1:
            raise Unsupported("config_groups", f"one group, not {len(fields['config_groups'])}")
        [group] = fields["config_groups"].values()
        _expect("format", fields["format"], *FORMATS.values())
        _expect("format", group.get("format") or fields["format"], fields["format"])
        _expect("output_activations", group.get("output_activations"), None)

        scheme = next(name for name, stored in FORMATS.items() if stored == fields["format"])
        for side, fixed in zip(("weights", "input_activations"), _ARGUMENTS[scheme], strict=True):
            if fixed is None:
                _expect(side, group.get(side), None)
            given = _DEFAULTS | {key: value for key, value in (group.get(side) or {}).items() if value is not None}
            for key, value in (fixed or {}).items():
                _expect(f"{side}.{key}", given.get(key), value)
        weights, targets, ignore = group["weights"], tuple(group["targets"]), tuple(fields.get("ignore") or ())
        _expect("weights.actorder", weights.get("actorder") or None, None, "weight", "static")  # the two are synonyms
        _check_expressions("targets", targets)
        _check_expressions("ignore", ignore)
        if scheme != "int4":
            return cls(scheme, targets, ignore)
        if not isinstance(size := weights.get("group_size"), int) or size <= 0 or size % 8:
            raise Unsupported("weights.group_size", f"a positive multiple of 8, not {size!r}")
        return cls(scheme, targets, ignore, size, weights.get("symmetric", True))

    def to_json(self) -> dict[str, Any]:
        weights, inputs = _ARGUMENTS[self.scheme]
        if self.scheme == "int4":
            weights = weights | {"group_size": self.group_size, "symmetric": self.symmetric}
        group = {"targets": list(self.targets), "weights": weights, "input_activations": inputs}
        return {
            "quant_method": "compressed-tensors",
            "format": FORMATS[self.scheme],
            "quantization_status": "compressed",
            "config_groups": {"group_0": group | {"output_activations": None, "format": FORMATS[self.scheme]}},
            "ignore": list(self.ignore),
        }

    def covers(self, linear: str) -> bool:
        """Whether the linear layer of this name in a checkpoint is quantized."""
        targeted, ignored = (any(_matches(entry, linear) for entry in rule) for rule in (self.targets, self.ignore))
        return targeted and not ignored


def _matches(entry: str, linear: str) -> bool:
    """compressed-tensors anchors an expression at its start only. Names may be written with `model.` in front."""
    names = linear, f"model.{linear}"
    if entry.startswith("re:"):
        return any(re.match(entry.removeprefix("re:"), name) for name in names)
    return entry in ("Linear", *names)


def _check_expressions(field: str, entries: tuple[str, ...]) -> None:
    for entry in entries:
        try:
            _matches(entry, "")
        except re.error as error:
            raise Unsupported(field, f"names or regular expressions, not {entry!r} ({error})") from None


def _expect(field: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise Unsupported(field, f"{' or '.join(map(repr, allowed))}, not {value!r}")
