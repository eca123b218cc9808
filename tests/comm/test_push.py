"""The kernels of push.cu, emulated in one process for each rank, against the library's stand-in for them."""

import random
import time

import pytest
import torch

from braid.comm.group import AllToAll, SymmetricBuffer
from braid.comm.keys import KeyGather, KeyWorkspace, LayerKeys
from braid.comm.simulated import simulated_group
from braid.comm.split import GatherInput, RowSplit
from braid.comm.workspace import Workspace
from braid.comm.world import poll
from braid.config import PAGE_TOKENS
from braid.ops.gather import Transfer, find_chunks
from braid.ops.kernels import nvrtc, push
from braid.ops.link import Link, Traffic
from braid.ops.paged import Store
from braid.ops.step import Paging, locate
from braid.ops.table import Ops
from braid.ops.tensors import FP8, activation
from tests.comm.emulated import needs_emulator
from tests.comm.recording import recorded
from tests.ops import emulator
from tests.ranks import on_ranks

pytestmark = needs_emulator

RANKS = 4
CPU = torch.device("cpu")
CHUNKS = {3: (300, 20), 1: (0, 7), 2: (511, 33)}  # By slot, where each starts and its length. A block is 256.
PIECES, PIECE_KEYS = 5, 512  # The chunks' six blocks leave two pieces empty.


def with_buffers(group, allocate):
    return group.with_routes([AllToAll("none", 0, None, allocate)])


def prefill_batch(rank):
    positions, slots = [], []
    for slot, (start, length) in CHUNKS.items():
        positions += [*range(start, start + length), *[-1] * (-length % 16)]
        slots += [slot] * -(-length // 16)
    positions, slots = torch.tensor([*positions, *[-1] * 32]).int(), torch.tensor([*slots, 0, 0]).int()
    page_table = torch.tensor(random.Random(0).sample(range(12), 12)).int().view(4, 3)
    return locate(positions, 0, slots, Paging(page_table, torch.ones(2), rank, RANKS))


def split_exchanges(group, copies=None):
    """What each kind of exchange gives, in the order in which a layer has them."""
    torch.manual_seed(group.rank)
    ops, split = Ops(), RowSplit(Workspace(group, 1 << 19, CPU, copies or Ops()), prefill_batch(group.rank))
    own = split.own_rows
    yield split.scatter_terms(ops, torch.randint(-99, 99, (RANKS * own, 11, 520)).bfloat16(), torch.bfloat16)
    x, decode = (activation(torch.randn(rows, 256), fp8=True) for rows in (own, 3))
    ids = torch.randint(9, (own, 3), dtype=torch.int32)
    yield from split.all_gather(
        [
            GatherInput(x.codes, decode.codes),
            GatherInput(x.scales, decode.scales, transposed=True),
            GatherInput(ids),
            GatherInput(x.scales[0]),
        ]
    )
    yield split.to_owners(ops, torch.randn(RANKS * own, 1, 6).bfloat16(), torch.bfloat16)
    yield from split.from_owners(activation(torch.randn(own, RANKS * 256), fp8=True))[1:]


def cached_keys(rank):
    torch.manual_seed(rank)
    rows = 12 * PAGE_TOKENS
    latent, index = (Store(torch.randn(rows, width).to(FP8), torch.rand(rows)) for width in (80, 16))
    return LayerKeys([latent, Store(torch.randn(rows, 6).bfloat16(), None)], index)


def key_gathers(group):
    """The blocks in use, of the indexer's keys and of each piece."""
    keys = cached_keys(group.rank)
    buffers = KeyWorkspace(group, keys, PIECE_KEYS, PIECES, Ops())
    gather = KeyGather(Ops(), buffers, prefill_batch(group.rank), [keys], PIECES)
    gather.next_layer()
    yield from (x[: 3 * PIECE_KEYS] for x in gather.index)
    for piece in gather._each_piece():
        if piece < 3:
            yield from LayerKeys(buffers.piece).tensors


def bits(tensors, rank=0):
    """A different rank is late to read each result."""
    found = []
    for number, x in enumerate(tensors):
        time.sleep(0.02 * (number % RANKS == rank))
        found.append(x.flatten().view(torch.uint8).clone())
    return found


def small_grids():
    push.PUSH_WARPS = push.GATHER_WARPS = push.GATHER_BLOCKS = 2
    push.MAX_BLOCKS = 3 * RANKS


def both_ways(rank, folder):
    world = rank.world(rank.config("none", RANKS))
    nvrtc._run = emulator._run
    small_grids()

    def allocate(nbytes):
        names = poll(world.host_group, f"{folder}/{rank.rank}.{nbytes}")
        mapped = [torch.from_file(name, shared=True, size=nbytes, dtype=torch.uint8) for name in names]
        return SymmetricBuffer(mapped[rank.rank], torch.tensor([x.data_ptr() for x in mapped]), None, mapped)

    found = {}
    for work in (split_exchanges, key_gathers):
        with recorded() as calls:
            want = bits(work(world.tp), rank.rank)
        got = bits(work(with_buffers(world.tp, allocate)), rank.rank)
        sent = sum(call.nbytes * (RANKS - 1) // (RANKS if call.kind == "all_to_all" else 1) for call in calls)
        found[work.__name__] = all(world.poll(all(map(torch.equal, got, want)))), sent, want
    return found


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return on_ranks(RANKS, both_ways, tmp_path_factory.mktemp("buffers"))


@pytest.mark.parametrize("work", ["split_exchanges", "key_gathers"])
def test_every_rank_gets_the_bits_that_the_library_gives(real, work):
    assert real[work][0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the workspace is on the CPU")
def test_the_library_gets_and_delivers_the_same_bits_through_the_copy_kernel():
    group = simulated_group(RANKS, Link(CPU))
    _, *got = bits(split_exchanges(group, Ops().use_kernels()))  # The interpreter cannot sum the first's BF16.
    _, *want = bits(split_exchanges(group))
    assert len(got) == 7 and all(map(torch.equal, got, want))


def test_the_library_sends_from_and_delivers_to_a_contiguous_end_in_place():
    workspace = Workspace(simulated_group(RANKS, Link(CPU)), 0, CPU, ops := Ops())
    ops.fill({"copy_strided": lambda *_: pytest.fail("it copied")})
    rows, target = torch.randn(RANKS, 2, 3, 8), torch.zeros(RANKS, 2, 3, 8)
    for source in (rows, rows[1].expand_as(rows)):
        workspace.exchange([Transfer(source, target)])
        assert torch.equal(target, source)


def test_a_block_that_another_chunk_writes_is_not_sent_as_cached():
    batch = prefill_batch(0)
    assert find_chunks(batch, 256).table[:3, :2].tolist() == [[3, 1], [1, 0], [2, 1]]
    batch.page_table[2, 0] = batch.page_table[1, 0]  # Slot 1 is writing that one,
    batch.page_table[3, 0] = batch.page_table[0, 0]  # and only padding stands in this one.
    assert find_chunks(batch, 256).table[:3, :2].tolist() == [[3, 1], [1, 0], [2, 0]]


def test_gathered_keys_stand_in_the_order_of_their_positions(real):
    scales = real["key_gathers"][2][1].view(torch.float32)
    own = [cached_keys(rank).indexer.scales.view(-1, PAGE_TOKENS) for rank in range(RANKS)]
    pages = prefill_batch(0).page_table
    for slot, first in {3: 0, 1: 512, 2: 768}.items():
        for position in range(sum(CHUNKS[slot])):
            page, key = divmod(position // RANKS, PAGE_TOKENS)
            assert scales[first + position] == own[position % RANKS][pages[slot, page], key]


@pytest.mark.parametrize(("work", "hops"), [(split_exchanges, 4), (key_gathers, 3 + 2 * 2)])
def test_a_simulated_link_counts_the_bytes_that_real_ranks_send(real, monkeypatch, work, hops):
    monkeypatch.setattr(nvrtc, "_run", emulator._run)
    for name in ("PUSH_WARPS", "GATHER_WARPS", "GATHER_BLOCKS"):
        monkeypatch.setattr(push, name, 2)
    link = Link(CPU)

    def allocate(nbytes):
        local = torch.zeros(nbytes, dtype=torch.uint8)
        return SymmetricBuffer(local, torch.tensor([local.data_ptr()] * RANKS), link.state)

    bits(work(with_buffers(simulated_group(RANKS, link), allocate)))
    assert link.take_traffic() == Traffic(hops=hops, bytes=real[work.__name__][1])
