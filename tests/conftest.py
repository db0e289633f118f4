import functools
import gzip
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import onepass
from onepass.checkpoint.synthetic import READ_ONCE, write_random_checkpoint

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


@pytest.fixture(scope="session")
def golden_folders(data, tmp_path_factory):
    """The three tiny checkpoints that the golden cases were answered with, by name."""
    root = tmp_path_factory.mktemp("golden")
    tokenizer = gzip.decompress((data / "tokenizer/tokenizer.json.gz").read_bytes())
    for name in ("tiny", "turbo", "ultra"):
        with tarfile.open(data / "base/tiny/checkpoint.tar.xz") as archive:
            archive.extractall(root / name, filter="data")
        (root / name / "tokenizer.json").write_bytes(tokenizer)
        shutil.copyfile(
            data / "tokenizer" / ("" if name == "tiny" else "27b") / "tokenizer_config.json",
            root / name / "tokenizer_config.json",
        )
        for overlay in (data / "read-once/tiny" / name).glob("*"):
            shutil.copyfile(overlay, root / name / overlay.name)
    return {folder.name: folder for folder in root.iterdir()}


@pytest.fixture(scope="session")
def golden_model(golden_folders):
    @functools.cache
    def load(name, **options):
        return onepass.load(golden_folders[name], "cpu", "float32", confidence="entropy", **options)

    return load


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory):
    """A generated checkpoint of the base family."""
    return write_random_checkpoint(tmp_path_factory.mktemp("ck") / "base", attention_mode="noncausal_full_attention")


@pytest.fixture(scope="session")
def once_folder(tmp_path_factory):
    """A generated read-once checkpoint, with Box and Track."""
    return write_random_checkpoint(tmp_path_factory.mktemp("ck") / "once", **READ_ONCE)


@pytest.fixture(scope="session")
def base_model(base_folder):
    return onepass.load(base_folder, "cpu", "float32")


@pytest.fixture(scope="session")
def once_model(once_folder):
    return onepass.load(once_folder, "cpu", "float32")
