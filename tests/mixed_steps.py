"""A fixed run of mixed steps, and the same work as separate prefill and decode steps."""

import random

import numpy as np
from msgspec.structs import replace

from braid.engine.plan import Admission, Chunk, NewBlocks, StepPlan
from braid.protocol import Request, Sampling

DRAFTS = 3
CONSTRAINED = (2, 5)  # The slots whose masks allow even ids alone.
SCORED = 4  # The slot that asks for its prompt's logprobs.
PROMPT_TOKENS = {1: 70, 2: 9, 3: 33, 4: 150, 5: 1, 6: 21}  # By slot.
STEPS = [  # The decoding slots, and how many tokens each chunk takes, by slot.
    ([], {1: 70, 2: 9, 3: 16}),
    ([2, 1], {3: 17, 4: 48}),
    ([1, 3, 2], {4: 80, 5: 1}),
    ([5], {6: 21, 4: 22}),
    ([6, 5, 4, 3, 2, 1], {}),
]


def start_runner(rank, model, dcp=1, device="cpu", **settings):
    sizes = dict(max_num_seqs=7, max_num_batched_tokens=112, max_model_len=256, kv_cache_tokens=7 * 256)
    return rank.runner(model, dcp, device, num_speculative_tokens=DRAFTS, **sizes, **settings)


def mixed_and_apart(rank, model, dcp):
    """Each step's results from mixed steps, and then from steps of one kind, on the same runner."""
    runner = start_runner(rank, model, dcp)
    plans = fixed_plans(runner.info)
    mixed = [run_plan(runner, plan) for plan in plans]
    apart = []
    for plan in plans:
        decoded = run_plan(runner, StepPlan(decoding=plan.decoding, drafts=DRAFTS, constrained=True))
        apart.append(decoded + run_plan(runner, replace(plan, decoding=[], drafts=0)))
    return mixed, apart


def fixed_plans(info, repeats=0):
    """STEPS, and then `repeats` more, in which all of those slots decode beside the first token of another prompt."""
    rng = random.Random(0)
    prompts = {slot: rng.choices(range(info.vocab_size), k=count) for slot, count in PROMPT_TOKENS.items()}
    computed = dict.fromkeys(prompts, 0)
    blocks = 256 // info.block_tokens
    plans = []
    for decoding, sizes in STEPS:
        plan = StepPlan(decoding=decoding, drafts=DRAFTS, constrained=True)
        for slot, size in sizes.items():
            ids, start = prompts[slot], computed[slot]
            if start == 0:
                sampling = Sampling(seed=slot, top_p=0.9, grammar="even" if slot in CONSTRAINED else None)
                plan.admissions.append(Admission(slot, Request(str(slot), ids, 99, sampling, logprobs=2)))
                plan.new_blocks.append(NewBlocks(slot, 0, list(range((slot - 1) * blocks, slot * blocks))))
            computed[slot] = end = start + size
            next_token = ids[end] if end < len(ids) else None
            plan.chunks.append(Chunk(slot, start, ids[start:end], next_token, score=1 if slot == SCORED else None))
        plans.append(plan)
    other = Admission(7, Request("7", [1, 2], 1, Sampling(seed=7)))
    beside = StepPlan([other], [NewBlocks(7, 0, [6 * blocks])], [Chunk(7, 0, [1], 2)])
    plans += [replace(beside, decoding=list(prompts), drafts=DRAFTS, constrained=True)] * repeats
    return plans


def run_plan(runner, plan):
    if not plan.slots:
        return []
    runner.launch(plan)
    even = np.full(-(-runner.info.vocab_size // 32) * 4, 0b01010101, np.uint8).tobytes()
    masks = {slot: even * (DRAFTS + 1) for slot in plan.decoding if slot in CONSTRAINED}
    runner.sample_with_masks(masks | {chunk.slot: even for chunk in plan.chunks if chunk.slot in CONSTRAINED})
    return runner.collect()
