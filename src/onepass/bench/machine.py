"""What a model runs on, and the most memory that it has taken there."""

import os
import platform
import re
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch


def describe(device: torch.device) -> dict[str, Any]:
    return {
        "device": str(device),
        "device_name": device_name(device),
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version()} | versions("onepass", "torch", "triton"),
    }


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return str(torch.cpu.get_capabilities().get("cpu_name") or platform.processor() or device)
    name = _device_function(device, "get_device_name")
    return str(name(device) if name else device)


def versions(*packages: str) -> dict[str, str | None]:
    found: dict[str, str | None] = dict.fromkeys(packages)
    for package in packages:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def peak_memory(device: torch.device) -> tuple[int | None, str]:
    """Bytes since the process began, if the system tells, and whose they are: `device` or `process`."""
    # Reserved, because the working set of a CUDA graph no longer counts as allocated once it is captured.
    reserved = _device_function(device, "max_memory_reserved")
    return (reserved(device), "device") if reserved else (_peak_resident(), "process")


def _device_function(device: torch.device, name: str) -> Any:
    return getattr(getattr(torch, device.type, None), name, None)


def _peak_resident() -> int | None:
    with suppress(OSError):  # Linux's `getrusage` starts from the peak of the process that launched this one
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024
    try:
        import resource
    except ImportError:  # Windows
        return None
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
