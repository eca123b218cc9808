"""Every family against transformers, with concurrent prompts chunked, cached and preempted."""

from functools import partial

import pytest
import torch

from braid.model.families import FAMILIES, read_spec
from tests.checkpoints import MODELS, RELAID, oracle_logprobs, tiny_model
from tests.model.workloads import SETTINGS, TOLERANCE, check, prompt, request, workload
from tests.ranks import on_ranks


def run(rank, model, layouts, hit=512):
    return [
        rank.drive(rank.runner(model, dcp, num_speculative_tokens=drafts, **SETTINGS), partial(workload, hit=hit))
        for dcp, drafts in layouts
    ]


@pytest.mark.parametrize(
    ("tp", "dcps", "counts"),
    [
        (1, [1], range(6)),
        (2, [2], [0, 1, 5]),
        (4, [2, 4], [3]),
        pytest.param(2, [2], [2, 3, 4], marks=pytest.mark.long),
        pytest.param(4, [2, 4], [0, 1, 2, 4, 5], marks=pytest.mark.long),
    ],
)
def test_glm_matches_transformers_with_any_number_of_drafts(short, tp, dcps, counts):
    check(short, on_ranks(tp, run, short, [(dcp, drafts) for dcp in dcps for drafts in counts]))


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return {family: write(tmp_path_factory.mktemp(family)) for family, write in MODELS.items()}


def run_each(rank, models, dcp):
    return {
        family: run(rank, model, [(dcp, 1 if read_spec(model).draft else 0)], hit=128)
        for family, model in models.items()
    }


@pytest.fixture(scope="module", params=[(1, 1), (2, 1), (4, 2)], ids="tp{0[0]}-dcp{0[1]}".format)
def results(request, families):
    """Ranks take long to start, so one set runs every family."""
    tp, dcp = request.param
    return on_ranks(tp, run_each, families, dcp)


@pytest.mark.parametrize("family", MODELS)
def test_each_family_matches_transformers(families, results, family):
    check(families[family], results[family], hit=128, recurrent=read_spec(families[family]).state_bytes > 0)


@pytest.mark.long
@pytest.mark.parametrize("family", RELAID)
def test_qwen3_5_matches_transformers_in_its_other_layout(tmp_path, family):
    model = tiny_model(tmp_path, family)
    check(model, on_ranks(1, run, model, [(1, 1)], 128), hit=128, recurrent=True)


def test_every_model_type_has_a_row():
    assert FAMILIES.keys() <= {"glm_moe_dsa", *MODELS, *RELAID}


def run_in_fp8(rank, models, dcp):
    settings = SETTINGS | dict(kv_cache_dtype="fp8", num_speculative_tokens=0)
    asked = [request("scored", prompt(200, 0), 1, prompt_logprobs=0)]
    outputs = [rank.drive(rank.runner(model, dcp, **settings), lambda rank: rank.generate(asked)) for model in models]
    return rank.rank or [torch.tensor([logprob.value for logprob in output.prompt_logprobs]) for (output,) in outputs]


@pytest.mark.long
def test_dcp_adds_little_to_the_rounding_of_fp8_kv(families):
    """Sums in another order move a few values across an FP8 step, so the two runs are close and not equal."""
    models, ids = [families[name] for name in ("qwen3", "qwen3_5_moe", "deepseek_v3")], prompt(200, 0)
    runs = on_ranks(1, run_in_fp8, models, 1), on_ranks(4, run_in_fp8, models, 2)
    for model, alone, sharded in zip(models, *runs, strict=True):
        rounding = (alone - oracle_logprobs(model, ids)[range(199), ids[1:]]).abs().mean()
        assert TOLERANCE < rounding < 0.2 and (sharded - alone).abs().mean() < rounding / 10
