"""Starting a private Ray on this machine, or joining a cluster, and what each replica asks of it.

No setting keeps Ray wholly on loopback, so two of its internals are replaced here, and the extra pins its version.
"""

import logging
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from unittest.mock import patch

from onepass.errors import EngineError, OnepassError

LOOPBACK = "127.0.0.1"
LOCAL_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes the node's address loopback
    "RAY_AUTH_MODE": "token",  # else any user of this machine could run code through Ray's ports
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "0",  # this and the next two would open a port on each replica
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
}


@dataclass(frozen=True)
class Replicas:
    count: int
    cpus: float  # of each
    gpus: int
    local: bool  # their Ray ends with this command


@contextmanager
def connect(address: str | None, count: int, device: str, cpus: int | None) -> Iterator[Replicas]:
    """Without an address, starts a Ray that lives as long as the block."""
    if find_spec("ray") is None:
        raise OnepassError("--replicas needs Ray. Run: pip install 'onepass[ray]'")
    if device not in ("auto", "cpu", "cuda"):
        raise OnepassError("Ray gives each replica its GPU, so --device must be auto, cpu or cuda")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ.update(LOCAL_SETTINGS, RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    try:
        _join(address) if address else _start_local()
        yield _share(ray.cluster_resources(), count, device, cpus, local=address is None)
    except ray.exceptions.RayError as error:
        raise EngineError(f"a replica failed: {last_line(error)}") from error
    finally:
        ray.shutdown()


def last_line(error: object) -> str:
    """Ray's messages are remote tracebacks, which end with the cause."""
    return str(error).strip().rpartition("\n")[2]


def keep_replica_on_loopback() -> None:
    """Once its constructor returns, a Serve replica opens a port for other replicas on every interface."""
    import ray
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == LOOPBACK:
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, f"{LOOPBACK}:0")


def _start_local() -> None:
    import ray

    # Even with no dashboard and no usage statistics, this process asks three clouds' metadata services where it runs.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init("local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)


def _join(address: str) -> None:
    import ray

    if "://" in address or address == "local":
        raise OnepassError("--ray-address takes `auto` or the head's HOST:PORT, on a machine that is in the cluster")
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise OnepassError(f"cannot join the Ray cluster at {address}: {error}") from None


def _share(resources: dict[str, float], count: int, device: str, cpus: int | None, local: bool) -> Replicas:
    gpus = int(device == "cuda" or (device == "auto" and "GPU" in resources))
    if not local:  # it may grow, so what it has now is no limit
        return Replicas(count, cpus or 1, gpus, local)
    for unit, each in (("GPU", gpus), ("CPU", cpus or 0)):
        if count * each > resources.get(unit, 0):
            raise OnepassError(f"Ray finds {resources.get(unit, 0):g} {unit}s; the replicas need {count * each}")
    share = resources["CPU"] / count
    return Replicas(count, cpus or math.floor(share) or math.floor(share * 100) / 100, gpus, local)
