"""What penalties and a JSON schema add to a decode step, on an otherwise idle server with one replica.

    python -m benchmarks.constraints --port 8000

Each case streams at temperature 1 and top-p 0.95, and counts the engine's steps while all its requests decode.
A step's time follows the experts that it reads, so the cases say much the same: the schema lets free strings through,
and the other cases' prompts end in an opening quote. Plain runs twice, to show the noise. Pin the server's
`num_speculative_tokens`, or the cases may verify different numbers of drafts.
"""

import argparse
import asyncio
import json
import random

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

CASES = {
    "plain": {},
    "penalties": {"presence_penalty": 0.3, "frequency_penalty": 0.3, "repetition_penalty": 1.05},
    "schema": {"structured_outputs": {"json": {"type": "array", "items": {"type": "string"}, "minItems": 1000}}},
    "plain again": {},
}


async def counters(http):
    """Seconds spent decoding, summed over requests; steps; tokens; drafts; and the requests now running."""
    async with http.get("/metrics") as reply:
        text = await reply.text()
    values = {s.name: s.value for family in text_string_to_metric_families(text) for s in family.samples}
    totals = ("inter_token_latency_seconds_sum", "iteration_tokens_total_count", "generation_tokens_total")
    return [values[f"vllm:{name}"] for name in (*totals, "spec_decode_num_draft_tokens_total", "num_requests_running")]


async def begin(http, body):
    """A stream that has had its first token."""
    reply = await http.post("/v1/completions", json=body)
    if reply.status != 200:
        raise SystemExit(f"HTTP {reply.status}: {await reply.text()}")
    async for line in reply.content:
        if line.startswith(b"data: {") and any(c.get("token_ids") for c in json.loads(line[6:]).get("choices", ())):
            return reply
    raise SystemExit("a stream ended with no token")


async def fresh_counters(http, requests):
    """/metrics trails the engine, so wait until it moves."""
    stale = await counters(http)
    for _ in range(200):
        if (fresh := await counters(http)) != stale and fresh[-1] == requests:
            return fresh
        await asyncio.sleep(0.02)
    raise SystemExit(f"{requests} requests should decode throughout, but {fresh[-1]:.0f} run")


async def measure(http, bodies, seconds):
    """Milliseconds a step, and each request's tokens and drafts a step."""
    replies = await asyncio.gather(*(begin(http, body) for body in bodies))
    before = await fresh_counters(http, len(bodies))
    await asyncio.sleep(seconds)
    after = await fresh_counters(http, len(bodies))
    for reply in replies:
        reply.close()
    elapsed, steps, tokens, drafts, _ = (late - early for late, early in zip(after, before, strict=True))
    return [total / steps / len(bodies) for total in (1e3 * elapsed, tokens, drafts)]


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("requests", nargs="*", type=int, default=[1, 16])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=0.7, help="how long each case is timed")
    args = parser.parse_args()
    options = {"timeout": aiohttp.ClientTimeout(total=300), "read_bufsize": 1 << 22}  # Holds a whole unread stream.
    async with aiohttp.ClientSession(f"http://127.0.0.1:{args.port}", **options) as http:
        async with http.get("/v1/models") as reply:
            model = (await reply.json())["data"][0]["id"]
        async with http.post("/tokenize", json={"prompt": '"', "add_special_tokens": False}) as reply:
            quote = (await reply.json())["tokens"]
        common = {"model": model, "max_tokens": 8192, "temperature": 1.0, "top_p": 0.95, "ignore_eos": True}
        common |= {"stream": True, "return_token_ids": True}
        for requests in args.requests:
            prompts = [random.Random(n).choices(range(256), k=args.context) for n in range(requests)]
            plain = None
            for case, fields in CASES.items():
                tail = [] if case == "schema" else quote
                bodies = [common | fields | {"prompt": prompt + tail, "seed": n} for n, prompt in enumerate(prompts)]
                step_ms, tokens, drafts = await measure(http, bodies, args.seconds)
                plain = plain or step_ms
                row = {"requests": requests, "context": args.context, "case": case, "step_ms": round(step_ms, 3)}
                row |= {"over_plain": f"{step_ms / plain - 1:+.1%}", "tokens_per_step": round(tokens, 2)}
                print(json.dumps(row | {"drafts": round(drafts, 2)}), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
