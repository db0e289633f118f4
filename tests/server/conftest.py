import pytest
from server.running import KEY, Server

TIGHT_LIMITS = {
    "request-bytes": 300_000,
    "request-tokens": 5000,
    "questions": 8,
    "media": 2,
    "image-pixels": 100_000,
    "video-seconds": 2,
}


@pytest.fixture(scope="session")
def server(once_folder, tmp_path_factory):
    """A read-once model, with no key."""
    with Server(tmp_path_factory.mktemp("server"), once_folder, "--alias", "house", "--access-log") as server:
        yield server.ready()


@pytest.fixture(scope="session")
def keyed(base_folder, tmp_path_factory):
    """A model of the base family, with a key and tight limits."""
    flags = [f"--max-{name}={value}" for name, value in TIGHT_LIMITS.items()]
    with Server(tmp_path_factory.mktemp("keyed"), base_folder, *flags, key=KEY) as server:
        yield server.ready()
