import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of golden answers and published configs."""
    folder = os.environ.get("ONEPASS_TEST_DATA")
    if not folder:
        pytest.skip("ONEPASS_TEST_DATA does not name the folder of golden answers")
    return Path(folder).resolve()
