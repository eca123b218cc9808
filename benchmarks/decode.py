"""Time prefill and decode of any OpenAI-compatible server on this host, the same way for each.

Each case REQUESTSxCONTEXT sends distinct random token prompts twice: first cold, for one token
(prefill speed), then cached, streaming at temperature 1 and top-p 0.95. Decode figures cover only
the span in which all requests are decoding. `step` is tpot times the tokens a step yields, which
the server's vllm:spec_decode_* counters give; without those counters it is left empty.
"""

import argparse
import asyncio
import json
import random
import re
import shutil
import statistics
import subprocess
import time

import aiohttp


async def complete(http: aiohttp.ClientSession, model: str, prompt: list[int], tokens: int) -> list[tuple[float, int]]:
    """Returns (arrival time, tokens so far) for every chunk that brought tokens."""
    body = dict(model=model, prompt=prompt, max_tokens=tokens, temperature=1.0, top_p=0.95, ignore_eos=True)
    arrivals = []
    count = 0
    async with http.post("/v1/completions", json=body | dict(stream=True, return_token_ids=True)) as reply:
        if reply.status != 200:
            raise SystemExit(f"HTTP {reply.status}: {await reply.text()}")
        async for line in reply.content:
            if line.startswith(b"data: {") and (choices := json.loads(line[6:]).get("choices")):
                count += (new := len(choices[0].get("token_ids") or ()))
                if new:
                    arrivals.append((time.perf_counter(), count))
    if count != tokens:
        raise SystemExit(f"asked for {tokens} tokens, got {count}")
    return arrivals


async def speculation(http: aiohttp.ClientSession) -> list[float]:
    async with http.get("/metrics") as reply:
        text = await reply.text()
    pattern = r"^vllm:spec_decode_num_{}_total(?:{{.*}})? (\S+)$"
    return [sum(map(float, re.findall(pattern.format(name), text, re.M))) for name in ("drafts", "accepted_tokens")]


async def run_case(http: aiohttp.ClientSession, model: str, case: str, args: argparse.Namespace) -> dict:
    requests, context = map(int, case.split("x"))
    rng = random.Random(f"{case} {args.seed}")
    prompts = [rng.choices(range(256, args.vocab), k=context) for _ in range(requests)]
    start = time.perf_counter()
    await asyncio.gather(*(complete(http, model, prompt, 1) for prompt in prompts))
    row = dict(case=case, prefill_tok_s=round(requests * context / (time.perf_counter() - start)))
    await asyncio.sleep(args.settle)
    before = await speculation(http)
    start = time.perf_counter()
    streams = await asyncio.gather(*(complete(http, model, prompt, args.tokens) for prompt in prompts))
    await asyncio.sleep(args.settle)
    drafts, accepted = (after - was for after, was in zip(await speculation(http), before, strict=True))
    first = max(arrivals[0][0] for arrivals in streams)
    last = min(arrivals[-1][0] for arrivals in streams)
    spans = [[arrival for arrival in arrivals if first <= arrival[0] <= last] for arrivals in streams]
    if min(map(len, spans)) < 10:
        raise SystemExit(f"{case}: the requests hardly decoded together; raise --tokens or the server's capacity")
    tpot = 1e3 * sum(s[-1][0] - s[0][0] for s in spans) / sum(s[-1][1] - s[0][1] for s in spans)
    per_step = 1 + accepted / drafts if drafts else None
    return row | dict(
        cached_ttft_ms=round(1e3 * statistics.median(arrivals[0][0] - start for arrivals in streams)),
        tpot_ms=round(tpot, 3),
        tokens_per_step=per_step and round(per_step, 2),
        step_ms=per_step and round(tpot * per_step, 2),
    )


def gpu_name() -> str | None:
    query = ["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).strip() if shutil.which(query[0]) else None


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["1x32768", "4x32768", "2x131072", "16x16384", "64x4096"])
    parser.add_argument("--engine", default="braid", help="a label for the rows: engine, version and settings")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--tokens", type=int, default=768)
    parser.add_argument("--vocab", type=int, default=19000, help="prompt ids stay below this")
    parser.add_argument("--settle", type=float, default=0.5, help="seconds to let the server's counters catch up")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    options = dict(timeout=aiohttp.ClientTimeout(total=300), connector=aiohttp.TCPConnector(limit=0))
    async with aiohttp.ClientSession(f"http://127.0.0.1:{args.port}", read_bufsize=1 << 22, **options) as http:
        async with http.get("/v1/models") as reply:
            model = (await reply.json())["data"][0]["id"]
        await asyncio.gather(*(complete(http, model, [256 + i] * 9000, 32) for i in range(4)))  # warm up
        label = dict(engine=args.engine, gpu=gpu_name(), date=time.strftime("%F"))
        for case in args.cases:
            print(json.dumps(label | await run_case(http, model, case, args)), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
