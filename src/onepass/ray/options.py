"""The flags that `onepass serve` and `onepass batch` share."""

import argparse
from contextlib import AbstractContextManager
from pathlib import Path

from onepass.checkpoint import sample
from onepass.errors import OnepassError
from onepass.ray.cluster import Replicas, connect

RAY_OPTIONS = ("replicas", "ray_address", "replica_cpus")


def add_ray_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several GPUs, with the extra `ray`")
    group.add_argument("--replicas", type=int, metavar="N", help="copies of the model, each on a GPU of its own")
    group.add_argument("--ray-address", metavar="ADDRESS", help="`auto` or HOST:PORT of a cluster (default: start one)")
    meaning = "cores of each replica (default: an even share of this machine, or 1 on a cluster)"
    group.add_argument("--replica-cpus", type=int, metavar="N", help=meaning)


def wants_ray(arguments: argparse.Namespace) -> bool:
    if arguments.replicas is None and any(getattr(arguments, name) is not None for name in RAY_OPTIONS):
        raise OnepassError("--ray-address and --replica-cpus need --replicas")
    if any(count is not None and count < 1 for count in (arguments.replicas, arguments.replica_cpus)):
        raise OnepassError("--replicas and --replica-cpus must be at least 1")
    return arguments.replicas is not None


def connect_to_ray(arguments: argparse.Namespace) -> AbstractContextManager[Replicas]:
    return connect(arguments.ray_address or None, arguments.replicas, arguments.device, arguments.replica_cpus)


def for_replicas(arguments: argparse.Namespace) -> argparse.Namespace:
    """A cluster's processes start in another folder."""
    folder = Path(arguments.model).expanduser()
    if arguments.model == sample.NAME or not folder.is_dir():
        return arguments
    return argparse.Namespace(**vars(arguments) | {"model": str(folder.absolute())})
