"""Loading from folders and from a stand-in for the Hub, and what a damaged checkpoint is told."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import QUESTIONS

import onepass
from onepass.checkpoint import manifest
from onepass.checkpoint.writing import write_checkpoint
from onepass.cli import main

COMMIT = "a" * 40


@pytest.fixture
def folder(base_folder, tmp_path):
    return shutil.copytree(base_folder, tmp_path / "copy")


@pytest.fixture
def published(folder, tmp_path):
    """With a manifest, two shards, and files that loading must not touch."""
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    write_checkpoint(folder, tmp_path / "published", model_name="d3-test")
    for name in ("modeling_d3.py", "README.md"):
        (tmp_path / "published" / name).write_text("raise SystemExit('this file was run')")
    return tmp_path / "published"


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_shards_give_the_same_answers_under_the_manifest_s_name(published, base_model):
    expected = base_model.system_one(state="Hi", questions=QUESTIONS)
    with onepass.load(published, "cpu", torch.float32) as model:
        assert model(state="Hi", questions=QUESTIONS) == expected | {"model": "d3-test"}
    with pytest.raises(onepass.EngineError, match="closed"):
        model(state="Hi", questions=QUESTIONS)


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "decision_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
        "readout.safetensors",
    ],
)
@pytest.mark.parametrize("damage", ["missing", "cut", "pointer"])
def test_a_damaged_file_is_named(folder, name, damage):
    if damage == "missing":
        (folder / name).unlink()
    else:
        content = (folder / name).read_bytes()
        (folder / name).write_bytes(
            content[: len(content) // 2] if damage == "cut" else b"version git-lfs\noid sha256:"
        )
    with pytest.raises(onepass.CheckpointError, match=rf"[/ ]{name}"):
        onepass.load(folder, "cpu")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", lambda c: c["text_config"].update(intermediate_size=32), "has shape"),
        ("config.json", lambda c: c["text_config"]["layer_types"].append("full_attention"), "layers.4"),
        ("config.json", lambda c: c["text_config"]["layer_types"].pop(), "does not describe"),
        ("config.json", lambda c: c["text_config"].pop("head_dim"), "lacks the field 'head_dim'"),
        ("config.json", lambda c: c.update(model_type="llama"), "model_type"),
        ("decision_config.json", lambda c: c.update(format_version=2), "format_version"),
        ("decision_config.json", lambda c: c.update(prompt_layout="header-v2"), "prompt_layout"),
        ("decision_config.json", lambda c: c.update(temperature=0), "temperature"),
        ("decision_config.json", lambda c: c["token_ids"].reverse(), "disagrees"),
        (
            "decision_config.json",
            lambda c: c.update(temperature_by_questions={"max_questions": [4, 1], "temperature": [1, 1, 1]}),
            "temperature_by_questions",
        ),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, name, change, message):
    edit(folder / name, change)
    with pytest.raises(onepass.CheckpointError, match=message):
        onepass.load(folder, "cpu")


def test_the_manifest_finds_one_changed_byte(published, monkeypatch, capsys):
    assert main(["verify", str(published), "--device", "cpu", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["files"]["status"] == "passed"
    shard = next(published.glob("model-*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(onepass.CheckpointError, match=f"{shard.name}.*SHA-256"):
        onepass.load(published, "cpu")
    monkeypatch.setattr(manifest, "QUICK_HASH_BYTES", 1000)  # loading only checks a large file's size
    onepass.load(published, "cpu")
    assert main(["verify", str(published)]) == 1
    assert shard.name in capsys.readouterr().out


@pytest.mark.parametrize(
    "option",
    [{"device": "gpu"}, {"dtype": "float16"}, {"confidence": "max"}, {"pass_tokens": 0}, {"revision": "v1"}],
    ids=str,
)
def test_a_bad_option_is_named(base_folder, option):
    with pytest.raises(onepass.OnepassError, match=next(iter(option))):
        onepass.load(base_folder, **option)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(onepass.CheckpointError, match="nowhere is neither a folder nor a Hub name"):
        onepass.load(tmp_path / "nowhere")


@pytest.fixture
def hub(published):
    """Serves `published` as org/model on loopback, the way huggingface_hub asks for it."""
    contents = {path.name: path.read_bytes() for path in published.iterdir()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, headers = self.path.partition("?")[0], 200, {"X-Repo-Commit": COMMIT}
            if "org/model" not in path or "/v0" in path:
                status, body = 404, b""
                headers = {"X-Error-Code": "RevisionNotFound" if "/v0" in path else "RepoNotFound"}
            elif "/resolve/" in path:
                body = contents[name := path.rpartition("/")[2]]
                headers["ETag"] = hashlib.sha256(body).hexdigest()
                server.fetched.add(name)
            elif "/tree/" in path:
                body = json.dumps(
                    [{"type": "file", "path": n, "size": len(c), "oid": "0"} for n, c in contents.items()]
                ).encode()
            else:
                body = json.dumps(
                    {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in contents]}
                ).encode()
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fetched = set()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_hub_name_downloads_what_is_needed_and_then_works_offline(hub, tmp_path):
    def ask(*arguments, offline="0"):
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        environment = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": offline}
        command = [sys.executable, "-m", "onepass", "ask", *arguments, "--noul", "Is it?", "--device", "cpu"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return done.stdout if done.returncode == 0 else done.stderr

    assert "org/model is not a folder, is not fully cached" in ask("org/model", offline="1")
    assert "no such model" in ask("org/other")
    assert "no revision 'v0'" in ask("org/model", "--revision", "v0")
    answer = ask("org/model")
    assert "d3-test" in answer
    assert hub.fetched.isdisjoint({"modeling_d3.py", "README.md"})
    assert ask("org/model", offline="1") == answer


@pytest.mark.skipif(sys.platform != "linux", reason="it is about GNU OpenMP")
@pytest.mark.parametrize("threads", [1, 2], ids=["in a forked child", "leaving no team"])
def test_loading_beside_openmp_threads(base_folder, threads):
    code = f"""
import os, signal, time, torch, onepass
torch.set_num_threads(2)
torch.ones(1 << 22).sum()
if {threads} == 1 and os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(60)
torch.set_num_threads({threads})
before = set(os.listdir("/proc/self/task"))
model = onepass.load({str(base_folder)!r}, "cpu")
while {threads} > 1 and before <= set(os.listdir("/proc/self/task")):
    time.sleep(0.01)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
