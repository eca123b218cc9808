"""How long a stream waits between chunks while another request prefills, on a server on this host."""

import argparse
import asyncio
import json
import random
import time
from itertools import pairwise

import aiohttp
from decode import complete


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--context", type=int, default=131072, help="tokens of the prompt that arrives")
    parser.add_argument("--tokens", type=int, default=3000, help="of the stream, which must outlast the prefill")
    parser.add_argument("--vocab", type=int, default=19000, help="prompt ids stay below this")
    args = parser.parse_args()
    prompt = random.choices(range(256, args.vocab), k=args.context)  # Unseeded, so that no run finds it cached.
    async with aiohttp.ClientSession(f"http://127.0.0.1:{args.port}", read_bufsize=1 << 22) as http:
        async with http.get("/v1/models") as reply:
            model = (await reply.json())["data"][0]["id"]
        stream = asyncio.create_task(complete(http, model, prompt[-64:], args.tokens))
        await asyncio.sleep(0.5)
        start = time.perf_counter()
        [(end, _)] = await complete(http, model, prompt, 1)
        times = [at for at, _ in await stream]
    if not times[0] < start < end < times[-1]:
        raise SystemExit("the stream began after the prefill or ended before it; warm the server, or raise --tokens")
    gaps = [1e3 * (after - before) for before, after in pairwise(times) if after > start and before < end]
    print(json.dumps(dict(prefill_tok_s=round(args.context / (end - start)), gaps_ms=sorted(map(round, gaps)))))


if __name__ == "__main__":
    asyncio.run(main())
