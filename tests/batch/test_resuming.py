"""A run that ends early goes on where it stopped, and touches nothing that is not its own."""

import itertools
import json
import shutil
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
from batch.tables import NOUL, read_csv, saved_rows, start_batch, write_tickets
from filelock import FileLock
from server.running import eventually

from onepass.batch import journal, running
from onepass.batch.sources.delimited import Delimited
from onepass.batch.workers import Worker
from onepass.errors import RequestError
from onepass.scheduler import Scheduler


@pytest.fixture
def interrupt(batch, monkeypatch):
    """Runs the command until Ctrl-C comes after two chunks of four rows."""
    monkeypatch.setattr(running, "CHUNK_ROWS", 4)
    in_order = running._in_order

    def two_chunks(*arguments, **options):
        yield from itertools.islice(in_order(*arguments, **options), 2)
        raise KeyboardInterrupt

    def run(out, input="tickets.csv", **options):
        with monkeypatch.context() as patch:
            patch.setattr(running, "_in_order", two_chunks)
            assert batch(input, out, **options)[0] == 130
        assert saved_rows(out) == 8

    return run


def test_after_a_kill_every_row_is_there_once_and_no_worker_is_left(batch, base_folder):
    ids = write_tickets(2 * running.WORKER_CHUNK_ROWS)
    with start_batch(base_folder, "out.csv", "--workers", 1) as process:
        try:
            eventually(lambda: saved_rows("out.csv") or process.poll() is not None, seconds=180)
            children = psutil.Process(process.pid).children()
        finally:
            process.kill()
    assert children
    eventually(lambda: all(map(has_ended, children)))
    status, printed = batch("tickets.csv", "out.csv", "--json")
    assert status == 0
    assert 0 < json.loads(printed)["resumed_rows"] < len(ids)
    assert [row["id"] for row in read_csv("out.csv")] == ids


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_torn_write_is_cut_off_and_earlier_failures_still_count(batch, interrupt, suffix, monkeypatch):
    write_tickets(14)
    Path("tickets.csv").write_text(Path("tickets.csv").read_text().replace("00001,", "00001,,"))
    monkeypatch.setattr(running, "THREADS", 1)  # so that rows share passes alike in both runs, to the last digit
    monkeypatch.setattr(Scheduler, "submit", lambda self, job, submit=Scheduler.submit: waited(submit(self, job)))
    interrupt(f"out.{suffix}")
    with open(f"out.{suffix}.partial/rows", "ab") as file:
        file.write(b"half a ro")
    status, printed = batch("tickets.csv", f"out.{suffix}")
    assert (status, "answered 8 of them" in printed, "1 failed" in printed) == (1, True, True)
    batch("tickets.csv", f"whole.{suffix}")
    read = pq.read_table if suffix == "parquet" else Path.read_bytes
    assert read(Path(f"out.{suffix}")) == read(Path(f"whole.{suffix}"))


def waited(future):
    future.result()
    return future


def test_parquet_input_resumes_inside_a_batch(batch, interrupt, monkeypatch):
    ids = write_tickets(14)
    batch("tickets.csv", "tickets.parquet", "--prefix", "old.")
    interrupt("out.csv", "tickets.parquet")
    monkeypatch.setattr(running, "CHUNK_ROWS", 5)
    assert batch("tickets.parquet", "out.csv")[0] == 0
    assert [row["id"] for row in read_csv("out.csv")] == ids


@pytest.mark.parametrize("change", ["model", "questions", "input", "option --state-column", "version"])
def test_a_changed_run_is_not_resumed(batch, interrupt, base_folder, change):
    write_tickets(14)
    model = shutil.copytree(base_folder, "model")
    interrupt("out.csv", model=model)
    path, old, new = {
        "questions": ("questions.json", b"Angry", b"Happy"),
        "input": ("tickets.csv", b"00013 is", b"00013 IS"),
        "version": ("out.csv.partial/progress.json", b'"version": 1', b'"version": 2'),
        "model": ("model/readout.safetensors", Path("model/readout.safetensors").read_bytes()[-8:], bytes(8)),
    }.get(change, ("tickets.csv", b"", b""))
    Path(path).write_bytes(Path(path).read_bytes().replace(old, new))
    flags = ["--state-column", "text"] if change.startswith("option") else []
    status, printed = batch("tickets.csv", "out.csv", *flags, model=model)
    assert status == 2
    assert ("it has version 2" if change == "version" else f"the {change} changed") in printed
    assert saved_rows("out.csv") == 8


@pytest.mark.parametrize("step", ["rename", "rmtree"])
def test_a_kill_in_the_last_steps_loses_nothing(batch, monkeypatch, step):
    def die(*_, **__):
        raise KeyboardInterrupt

    ids = write_tickets(3)
    with monkeypatch.context() as patch:
        patch.setattr(Path if step == "rename" else journal.shutil, step, die)
        assert batch("tickets.csv", "out.parquet")[0] == 130
    assert batch("tickets.csv", "out.parquet")[0] == 0
    assert pq.read_table("out.parquet")["id"].to_pylist() == ids
    assert not Path("out.parquet.partial").exists()


@pytest.mark.parametrize("other", ["out.csv", "out.csv.partial", "out.csv.partial/rows.txt", "out.csv.partial/rows"])
def test_an_unrelated_file_is_left_alone(batch, other):
    write_tickets(1)
    Path(other).parent.mkdir(exist_ok=True)
    Path(other).write_text("mine")
    assert batch("tickets.csv", "out.csv")[0] == 2
    assert Path(other).read_text() == "mine"


@pytest.mark.parametrize(("path", "cause"), [("out.csv", "already exists"), ("tickets.csv", "changed while")])
def test_a_file_that_is_written_during_the_run_stops_it(batch, monkeypatch, path, cause):
    write_tickets(1)
    rows = Delimited.rows
    monkeypatch.setattr(Delimited, "rows", lambda *arguments: Path(path).write_text("mine") and rows(*arguments))
    status, printed = batch("tickets.csv", "out.csv")
    assert (status, cause in printed, Path(path).read_text()) == (2, True, "mine")


def test_rows_from_an_input_that_was_changed_and_put_back_are_not_published(batch, monkeypatch):
    write_tickets(2)
    table, chunks = Path("tickets.csv"), Delimited.chunks
    original = table.read_bytes()
    with monkeypatch.context() as patch:
        edited = original.replace(b"late", b"here")
        patch.setattr(Delimited, "chunks", lambda *arguments: table.write_bytes(edited) and chunks(*arguments))
        assert batch(table, "out.csv")[0] == 2
    table.write_bytes(original)
    status, printed = batch(table, "out.csv")
    assert (status, "the input changed" in printed, Path("out.csv").exists()) == (2, True, False)


def test_a_worker_that_dies_stops_the_run_which_then_resumes(batch, monkeypatch):
    ids = write_tickets(12)
    monkeypatch.setattr(running, "WORKER_CHUNK_ROWS", 4)
    calls = itertools.count()

    def piece(self, *arguments, piece=Worker.piece):
        if next(calls) == 1:
            self.stop()
        return piece(self, *arguments)

    monkeypatch.setattr(Worker, "piece", piece)
    status, printed = batch("tickets.csv", "out.csv", "--workers", 1)
    assert (status, "a worker process died" in printed, saved_rows("out.csv")) == (2, True, 4)
    assert batch("tickets.csv", "out.csv")[0] == 0
    assert [row["id"] for row in read_csv("out.csv")] == ids


def test_two_runs_cannot_share_an_output(batch, interrupt):
    write_tickets(14)
    interrupt("out.csv")
    with FileLock("out.csv.partial/lock"):
        assert batch("tickets.csv", "out.csv") == (2, "onepass: another run is writing out.csv\n")
    assert saved_rows("out.csv") == 8


def test_a_prompt_that_does_not_fit_fails_alone_in_a_workers_chunk(batch, monkeypatch):
    def submit(self, job, submit=Scheduler.submit):
        if max(branch.length for branch in job.tree.branches) > 1000:
            raise RequestError("it does not fit", "out_of_memory")
        return submit(self, job)

    monkeypatch.setattr(Scheduler, "submit", submit)
    Path("in.csv").write_text(f"text\na\n{'b' * 1000}\nc\n")
    Path("questions.json").write_text(json.dumps(NOUL))
    assert batch("in.csv", "out.csv", "--workers", 1)[0] == 1
    assert [row["error"] for row in read_csv("out.csv")] == ["", "it does not fit", ""]


def test_only_a_few_chunks_are_read_ahead_of_the_output(batch, monkeypatch):
    write_tickets(60)
    monkeypatch.setattr(running, "CHUNK_ROWS", 2)
    monkeypatch.setattr(journal, "SAVE_SECONDS", 0)
    chunks, leads = Delimited.chunks, []

    def watched(*arguments):
        for number, chunk in enumerate(chunks(*arguments)):
            leads.append(number - saved_rows("out.csv") // 2)
            yield chunk

    monkeypatch.setattr(Delimited, "chunks", watched)
    assert batch("tickets.csv", "out.csv")[0] == 0
    assert (len(leads), max(leads)) == (30, 2 * running.THREADS)
