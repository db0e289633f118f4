"""Commands that start a Ray, and what they leave running."""

import ipaddress
import sys
from contextlib import contextmanager, suppress

import psutil
from server.running import ENVIRONMENT

PATIENCE = 300  # seconds; Ray starts a dozen interpreters


@contextmanager
def running(log, *arguments):
    """Python with these arguments. Whatever it has started ends with it."""
    with open(log, "w") as file:
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=file, stderr=file, env=ENVIRONMENT)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def titled(process, text):
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] if text in " ".join(child.cmdline()) else []
    return found


def connections(process):
    family = {process.pid, *(child.pid for child in process.children(recursive=True))}
    return [connection for connection in psutil.net_connections() if connection.pid in family]


def assert_private(process):
    """Every socket is on loopback, and the process that would ask the clouds' metadata services is not there."""
    addresses = {
        ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:")) for connection in connections(process)
    }
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
    assert titled(process, "gcs_server")
    assert not titled(process, "dashboard.py")
