"""The ranks here are threads, and each node has a `poll` that hides the other nodes' memory from it."""

import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from braid.config import ConfigError
from braid.model import loader, reader
from braid.model.checkpoint import Checkpoint, Extent
from braid.model.loader import Loader, Matrix
from braid.model.random_weights import RandomCheckpoint
from braid.ops.tensors import FP8, Weight
from tests.model.eager_loader import EagerLoader

RANKS, EXPERTS, WINDOW_BYTES = 4, 12, 600_000


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(reader, "WINDOW_BYTES", WINDOW_BYTES)
    monkeypatch.setattr(reader, "READ_BYTES", 100_000)
    monkeypatch.setattr(reader, "GAP_BYTES", 0)
    monkeypatch.setattr(loader, "BAND_BYTES", 200_000)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A table that is larger than the whole ring, and experts whose scales lie in another file."""
    folder = tmp_path_factory.mktemp("shards")
    torch.manual_seed(0)
    table = torch.randn(5000, 256).bfloat16()
    experts = [Weight(torch.randn(256, 512).to(FP8), torch.rand(2, 4)) for _ in range(EXPERTS)]
    codes = {f"e.{n}.weight": expert.values for n, expert in enumerate(experts)}
    scales = {f"e.{n}.weight_scale_inv": expert.scales for n, expert in enumerate(experts)}
    save_file(codes, folder / "a.safetensors")
    save_file(scales | {"table.weight": table}, folder / "b.safetensors")
    return folder, table, experts


def on_nodes(nodes, work):
    barrier, values = threading.Barrier(RANKS, timeout=60), [None] * RANKS

    def run(rank):
        def poll(value):
            values[rank] = value
            barrier.wait()
            seen = list(values)
            barrier.wait()
            if isinstance(value, reader.Offer):
                is_far = [other * nodes // RANKS != rank * nodes // RANKS for other in range(RANKS)]
                return [offer._replace(token="far") if far else offer for offer, far in zip(seen, is_far, strict=True)]
            return seen

        return work(rank, poll)

    with ThreadPoolExecutor(RANKS) as threads:
        return list(threads.map(run, range(RANKS)))


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_node_reads_each_byte_once_through_a_bounded_ring(stored, nodes, monkeypatch):
    folder, table, experts = stored
    reads, ring_sizes, read_into = [], set(), Extent.read_into

    def noted(extent, buffer):
        reads.append(extent)
        ring_sizes.add(len(buffer.obj))
        read_into(extent, buffer)

    def load_share(rank, poll):
        load, heard = Loader(Checkpoint.open(folder), torch.bfloat16, torch.device("cpu")), []
        rows = load.dense(Matrix.whole("table", 5000, 256).row_share(rank, RANKS))
        columns = load.stacked([[Matrix.whole(f"e.{n}", 256, 512).column_share(rank, RANKS)] for n in range(EXPERTS)])
        negated = load.derived(torch.neg, rows)
        load.fill(poll, heard.append)
        assert sum(heard) == load.nbytes == rows.nbytes + columns.values.nbytes
        return rows, columns.dense(), negated

    monkeypatch.setattr(Extent, "read_into", noted)
    rows, columns, negated = zip(*on_nodes(nodes, load_share), strict=True)
    assert torch.equal(torch.cat(rows), table) and torch.equal(torch.cat(negated), -table)
    assert torch.equal(torch.cat(columns, -1), torch.stack([expert.dense() for expert in experts]))

    sizes = Counter()
    for extent in reads:
        sizes[os.path.basename(extent.file)] += extent.size
    assert sizes["a.safetensors"] == nodes * EXPERTS * 256 * 512  # Every node has a slice of every expert.
    one_band = 384 * 512 * (nodes - 1)  # Two nodes both read the band in which their rows meet.
    assert sizes["b.safetensors"] == table.nbytes + nodes * EXPERTS * 32 + one_band
    assert max(ring_sizes) < reader.RING_WINDOWS * (WINDOW_BYTES + 4096) < table.nbytes


def test_a_matrix_that_is_quantised_in_bands_equals_one_that_is_quantised_whole(stored, monkeypatch):
    matrix = Matrix.whole("table", 5000, 256)._replace(rows=slice(128, 5000))
    in_bands = EagerLoader(stored[0], "table").fused(matrix)
    monkeypatch.setattr(loader, "BAND_BYTES", 1 << 30)
    whole = EagerLoader(stored[0], "table").fused(matrix)
    assert torch.equal(in_bands.scales, whole.scales) and torch.equal(in_bands.dense(), whole.dense())


def test_every_fp8_code_is_widened_as_torch_would_in_a_weight_of_huge_pages(tmp_path):
    codes = torch.arange(1024 * 2048).remainder(257).to(torch.uint8).view(1024, 2048).view(FP8)
    weight = Weight(codes, torch.rand(8, 16))
    save_file({"a.weight": codes, "a.weight_scale_inv": weight.scales}, tmp_path / "model.safetensors")
    loaded = EagerLoader(tmp_path).dense(Matrix.whole("a", 1024, 2048).column_share(1, 2))
    assert loaded.nbytes >= loader.HUGE_PAGE_BYTES
    torch.testing.assert_close(loaded, weight.dense(torch.bfloat16)[:, 1024:], rtol=0, atol=0, equal_nan=True)


def test_made_up_experts_repeat_the_first_few_and_none_is_left_empty(stored):
    checkpoint = RandomCheckpoint(Checkpoint.open(stored[0]), torch.device("cpu"))
    checkpoint.distinct_experts = 5
    load = Loader(checkpoint, torch.bfloat16, torch.device("cpu"))
    stack = load.stacked([[Matrix.whole(f"e.{n}", 256, 512)] for n in range(EXPERTS)])
    load.fill()
    values = stack.dense()
    assert torch.equal(values, values[torch.arange(EXPERTS) % 5]) and len(values[:, 0].unique(dim=0)) == 5


def test_a_shard_that_shrinks_or_vanishes_after_its_header_was_read_is_named(tmp_path):
    file = tmp_path / "model.safetensors"
    for damage, cause in (lambda: os.truncate(file, 1000), "was cut off"), (file.unlink, "cannot be read"):
        save_file({"a.weight": torch.ones(64, 64)}, file)
        load = EagerLoader(tmp_path)
        damage()
        with pytest.raises(ConfigError, match=f"model.safetensors {cause}"):
            load.dense(Matrix.whole("a", 64, 64))
