"""What penalties and a JSON schema add to a decode step, on an otherwise idle server with one replica.

    python -m benchmarks.constraints --port 8000

Each case streams at temperature 1 and top-p 0.95, and counts the engine's steps while all its requests decode.
A step's time follows the experts that it reads, so the cases are made to say much the same. The schema is an array of
strings whose first starts with the request's own letter, and the other cases' prompts end in a quote and that letter.
Plain runs twice, to show the noise. Pin the server's `num_speculative_tokens`, or the cases may verify different
numbers of drafts.
"""

import argparse
import asyncio
import json
import random
import string

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

CASES = ("plain", "penalties", "schema", "plain again")
PENALTIES = {"presence_penalty": 0.3, "frequency_penalty": 0.3, "repetition_penalty": 1.05}
LETTERS = string.ascii_letters + string.digits
UNTIMED_TOKENS = 48  # Random weights first use up all the whitespace that JSON may have.


def fields(case, number, context, openings):
    """What sets one request of a case apart."""
    prompt = random.Random(number).choices(range(256), k=context)
    letter = LETTERS[number % len(LETTERS)]
    if case == "schema":
        schema = {"type": "array", "items": {"type": "string"}, "minItems": 1000}
        schema["prefixItems"] = [{"type": "string", "pattern": f"^{letter}"}]
        return {"prompt": prompt, "seed": number, "structured_outputs": {"json": schema}}
    return {"prompt": prompt + openings[letter], "seed": number} | (PENALTIES if case == "penalties" else {})


async def counters(http):
    """Seconds spent decoding, summed over requests; steps; tokens; drafts; and the requests now running."""
    async with http.get("/metrics") as reply:
        text = await reply.text()
    values = {s.name: s.value for family in text_string_to_metric_families(text) for s in family.samples}
    totals = ("inter_token_latency_seconds_sum", "iteration_tokens_total_count", "generation_tokens_total")
    return [values[f"vllm:{name}"] for name in (*totals, "spec_decode_num_draft_tokens_total", "num_requests_running")]


async def begin(http, body):
    """A stream that is under way."""
    count = 0
    reply = await http.post("/v1/completions", json=body)
    if reply.status != 200:
        raise SystemExit(f"HTTP {reply.status}: {await reply.text()}")
    async for line in reply.content:
        if line.startswith(b"data: {"):
            count += sum(len(choice["token_ids"]) for choice in json.loads(line[6:]).get("choices", ()))
        if count >= UNTIMED_TOKENS:
            return reply
    raise SystemExit(f"a stream ended after {count} tokens")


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
    parser.add_argument("requests", nargs="*", type=int, default=[1, 16, 64])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--seconds", type=float, default=0.5, help="how long each case is timed")
    args = parser.parse_args()
    options = {"timeout": aiohttp.ClientTimeout(total=300), "read_bufsize": 1 << 22}  # Holds a whole unread stream.
    async with aiohttp.ClientSession(f"http://127.0.0.1:{args.port}", **options) as http:
        async with http.get("/v1/models") as reply:
            model = (await reply.json())["data"][0]["id"]
        openings = {}
        for letter in LETTERS:
            async with http.post("/tokenize", json={"prompt": f'"{letter}', "add_special_tokens": False}) as reply:
                openings[letter] = (await reply.json())["tokens"]
        common = {"model": model, "max_tokens": 8192, "temperature": 1.0, "top_p": 0.95, "ignore_eos": True}
        common |= {"stream": True, "return_token_ids": True}
        for requests in args.requests:
            plain = None
            for case in CASES:
                bodies = [common | fields(case, number, args.context, openings) for number in range(requests)]
                step_ms, tokens, drafts = await measure(http, bodies, args.seconds)
                plain = plain or step_ms
                row = {"requests": requests, "context": args.context, "case": case, "step_ms": round(step_ms, 3)}
                row |= {"over_plain": f"{step_ms / plain - 1:+.1%}", "tokens_per_step": round(tokens, 2)}
                print(json.dumps(row | {"drafts": round(drafts, 2)}), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
