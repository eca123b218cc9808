"""What a step of a real engine sends, and how the indexer's rows are shared out."""

from unittest.mock import patch

import pytest
import torch

from braid.model.indexer import RowShare
from braid.ops.indexer import join_shares
from braid.protocol import Output, Request, Sampling
from tests import make_checkpoint
from tests.comm.recording import recorded
from tests.ops.harness import scattered_batch
from tests.ranks import on_ranks

LAYERS, DRAFTS, REQUESTS, VOCABULARIES = 5, 2, 4, (512, 2048)
SAMPLINGS = {"greedy": Sampling(temperature=0, seed=0), "nucleus": Sampling(temperature=1, top_p=0.95, seed=0)}
SIZES = dict(num_speculative_tokens=DRAFTS, max_num_seqs=REQUESTS, max_num_batched_tokens=64, kv_cache_tokens=1024)


def one_step_each(rank):
    """For each way to sample: the bytes of each message in a decode step, and the rows that this rank scored."""
    ops, steps = rank.leader.runner.step.ops, {}
    for name, sampling in SAMPLINGS.items():
        scored = []

        def scoring(op, scored=scored):
            return lambda query, *rest: scored.append(len(query.heads)) or op(query, *rest)

        requests = [Request(f"{name} {n}", [n, 2, 3], 2, sampling) for n in range(REQUESTS)]
        rank.outputs = {request.id: Output(request.id) for request in requests}
        rank.leader.tick(requests)
        spies = {name: scoring(getattr(ops, name)) for name in ("index_select", "index_candidates")}
        with recorded() as calls, patch.multiple(ops, **spies):
            rank.leader.tick([])
        while not rank.leader.scheduler.idle or not all(output.finish for output in rank.outputs.values()):
            rank.leader.tick([])
        steps[name] = [call.nbytes for call in calls], scored
    return steps


def layouts(rank, models):
    return {
        (vocabulary, dcp): rank.drive(rank.runner(model, dcp, max_model_len=100, **SIZES), one_step_each)
        for vocabulary, model in models.items()
        for dcp in (1, 2)
    }


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    models = {}
    for size in VOCABULARIES:
        with patch.dict(make_checkpoint.SIZES["tiny"], vocab_size=size):
            models[size] = make_checkpoint.write_checkpoint("tiny", tmp_path_factory.mktemp("tiny"), LAYERS)
    return on_ranks(4, layouts, models)


INDEXERS = make_checkpoint.glm_config("tiny", LAYERS)["indexer_types"].count("full")


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("dcp", [1, 2])
def test_a_layer_makes_two_exchanges_two_more_with_dcp_and_one_more_with_an_indexer(steps, dcp, sampling):
    sent, _ = steps[VOCABULARIES[0], dcp][sampling]
    layer = 2 if dcp == 1 else 4
    verify = 1 + LAYERS * layer + INDEXERS  # The embedding's sum comes first.
    sample = 1 if sampling == "greedy" else 4
    draft = DRAFTS * (2 + layer + 1) + 1  # The embedding and its mix; the layer; the token. Only one pass indexes.
    assert 0 < INDEXERS < LAYERS and len(sent) == verify + sample + draft


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("dcp", [1, 2])
def test_no_message_grows_with_the_vocabulary(steps, dcp, sampling):
    small, large = (steps[size, dcp][sampling][0] for size in VOCABULARIES)
    assert small == large


@pytest.mark.parametrize("dcp", [1, 2])
def test_greedy_rows_and_drafts_send_one_pair_each(steps, dcp):
    sent, _ = steps[VOCABULARIES[0], dcp]["greedy"]
    assert sent[1 + LAYERS * 2 * dcp + INDEXERS] == 8 * REQUESTS * (DRAFTS + 1) and sent[-1] == 8 * REQUESTS


@pytest.mark.parametrize("dcp", [1, 2])
def test_ranks_that_hold_the_same_keys_score_different_requests(steps, dcp):
    _, scored = steps[VOCABULARIES[0], dcp]["greedy"]
    assert scored == [REQUESTS * (DRAFTS + 1) * dcp // 4] * (INDEXERS + 1)


@pytest.mark.parametrize("holders", [1, 2, 3, 8])
def test_shares_join_into_the_whole_batch(holders):
    for groups in range(1, 20):
        batch, _ = scattered_batch([(10 * n, 2) for n in range(groups)], 2, 4)
        shares = [RowShare(batch, holder, holders) for holder in range(holders)]
        assert shares[0].whole == (groups < 4 or holders == 1)
        sent = [share.batch.visible.roll(-share.overlap) for share in shares]
        assert torch.equal(shares[0].join(torch.stack(sent)), batch.visible)
        assert all(torch.equal(s.batch.slots, batch.slots.repeat_interleave(2)[s.rows][::2]) for s in shares)


@pytest.mark.parametrize("groups", [4, 5, 7, 8])
def test_under_dcp_the_merge_finds_each_row_in_its_share(groups):
    batch, _ = scattered_batch([(10 * n, 2) for n in range(groups)], 2, 4)
    by_shard = torch.arange(2 * 2 * groups * 2 * 3).view(2, 2 * groups, 2, 3)
    gathered = torch.stack([by_shard[:, RowShare(batch, holder, 4).rows] for holder in range(4)])
    assert torch.equal(join_shares(gathered, 2 * groups), by_shard)
