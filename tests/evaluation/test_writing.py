import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import onepass
from onepass.checkpoint import files, writing
from onepass.checkpoint.manifest import Manifest, sha256
from onepass.checkpoint.writing import check_destination, identity, write_checkpoint


def read(path):
    return json.loads(path.read_text())


def test_identity_is_the_publishers(data):
    manifest, decision = (read(data / "read-once/d3-turbo" / name) for name in (files.MANIFEST, files.DECISION_CONFIG))
    shards = [name for name in manifest["files_sha256"] if name.startswith("model-")]
    assert identity(shards, manifest["files_sha256"], decision) == manifest["identity"]


def test_tensors_are_sharded_and_load_back(once_folder, once_model, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 300_000)
    network = once_model.engine.network
    tensors = {name: -view for name, view in network.checkpoint_tensors().items()}
    write_checkpoint(once_folder, tmp_path / "new", tensors=tensors, readout=network.readout.weight / 3)
    shards = files.weight_files(tmp_path / "new")
    assert len(shards) > 2
    assert {tensor.dtype for tensor in load_file(tmp_path / "new" / shards[0]).values()} == {torch.bfloat16}
    with onepass.load(tmp_path / "new", "cpu", "float32") as model:
        assert model.name == "new"
        torch.testing.assert_close(dict(model.engine.network.checkpoint_tensors()), tensors, rtol=0, atol=0)
        assert torch.equal(model.engine.network.readout.weight, network.readout.weight / 3)
    parts = {"text": network.language_model, "vision": network.visual, "readout": network.readout, "loaded": network}
    counts = {name: sum(weight.numel() for weight in part.parameters()) for name, part in parts.items()}
    assert read(tmp_path / "new" / files.MANIFEST)["parameters"] == counts


def test_result_outlives_a_hub_cache_and_carries_what_others_need(once_folder, tmp_path):
    blobs, snapshot, out = shutil.copytree(once_folder, tmp_path / "blobs"), tmp_path / "snapshot", tmp_path / "out"
    carried = ["LICENSE", "chat_template.jinja", "video_preprocessor_config.json", "d3_runtime.py"]
    for name in (*carried, "README.md", "notes.txt"):
        (blobs / name).write_text(name)
    snapshot.mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    write_checkpoint(snapshot, out, decision={"temperature": 2.0})
    assert (out / files.WEIGHTS).samefile(blobs / files.WEIGHTS)
    shutil.rmtree(blobs)
    digests = {path.name: sha256(path) for path in out.iterdir() if path.name != files.MANIFEST}
    assert digests.keys() == {*files.ALWAYS_READ, files.WEIGHTS, *carried}
    assert Manifest.read(out).digests == digests
    assert read(out / files.MANIFEST)["identity"]["decision"]["temperature"] == 2.0

    (out / "LICENSE").unlink()
    with pytest.warns(UserWarning, match="lacks LICENSE"):
        write_checkpoint(out, tmp_path / "next")
    assert read(tmp_path / "next" / files.MANIFEST)["derived_from"]["model_name"] == "out"


def test_another_file_system_gets_a_symbolic_link(once_folder, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    write_checkpoint(once_folder, tmp_path / "out")
    assert (tmp_path / "out" / files.WEIGHTS).readlink() == once_folder / files.WEIGHTS


def test_destinations_that_are_refused(once_folder, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "alias").symlink_to(once_folder)
    for out, cause in [
        (once_folder, "is the source"),
        (tmp_path / "alias/inner", "inside it"),
        (tmp_path, "not an empty folder"),
        (tmp_path / "file", "not an empty folder"),
        (tmp_path / "file/inner", "cannot be made"),
    ]:
        with pytest.raises(onepass.CheckpointError, match=cause):
            check_destination(once_folder, out)


def test_failure_leaves_nothing_behind(once_folder, tmp_path):
    with pytest.raises(onepass.CheckpointError, match="temperature"):
        write_checkpoint(once_folder, tmp_path / "out", decision={"temperature": -1})
    assert not any(tmp_path.iterdir())


def test_damage_is_not_given_a_fresh_manifest(once_folder, tmp_path):
    write_checkpoint(once_folder, tmp_path / "first")
    (tmp_path / "first" / files.TOKENIZER_CONFIG).write_text("{}")
    with pytest.raises(onepass.CheckpointError, match=files.TOKENIZER_CONFIG):
        write_checkpoint(tmp_path / "first", tmp_path / "second")
