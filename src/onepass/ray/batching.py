"""`onepass batch` on Ray Data. Only the answering moves: the chunks, the order and the journal are the same."""

import logging
import pickle
import warnings
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, DataContext, Datasource, ReadTask
from ray.data.block import BlockMetadata

from onepass.batch.running import Runner
from onepass.batch.task import Piece
from onepass.ray.cluster import Replicas

BUFFER_BYTES = 64 << 20  # of chunks and pieces on their way


class _Chunks(Datasource):
    def __init__(self, runner: Runner, skip: int) -> None:
        super().__init__()
        self._runner, self._skip = runner, skip

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(lambda: map(_pack, self._runner.chunks(self._skip)), unknown)]


class _Replica:
    def __init__(self, runner: Runner) -> None:
        self._stack = ExitStack()  # open for as long as the process lives
        self._answer = self._stack.enter_context(runner.started())

    def __call__(self, block: pa.Table) -> pa.Table:
        return _pack(self._answer(_unpack(block)))


def answer_on_ray(runner: Runner, skip: int, replicas: Replicas) -> Generator[Piece]:
    """The pieces after the first `skip` rows."""
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "The minimum number of concurrent actors")  # fewer chunks than replicas
    context = DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = 1  # so that chunks are never merged
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(object_store_memory=BUFFER_BYTES)

    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # only this machine is sure to have the input
    chunks = ray.data.read_datasource(_Chunks(runner, skip), override_num_blocks=1, num_cpus=0, label_selector=here)
    pieces = chunks.map_batches(
        _Replica,
        fn_constructor_args=[runner],
        batch_size=1,
        batch_format="pyarrow",
        compute=ActorPoolStrategy(
            size=replicas.count, max_concurrent_calls_per_actor=runner.threads, enable_true_multi_threading=True
        ),
        num_cpus=replicas.cpus,
        num_gpus=replicas.gpus,
    )
    yield from map(_unpack, pieces.iter_batches(batch_size=1, batch_format="pyarrow"))


def _pack(value: object) -> pa.Table:
    """As one cell, so that Ray infers no types from the input's values."""
    return pa.table({"pickled": [pickle.dumps(value)]})


def _unpack(block: pa.Table) -> Any:
    return pickle.loads(block["pickled"][0].as_py())
