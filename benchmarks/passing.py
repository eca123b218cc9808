"""How long a short cached turn waits behind a cold prompt, and what that costs the prompt, on a running server."""

import argparse
import asyncio
import json
import random
import time

import aiohttp
from decode import complete


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--cold", type=int, default=131072, help="tokens of the cold prompt")
    parser.add_argument("--context", type=int, default=32768, help="tokens that each turn finds cached")
    parser.add_argument("--new", type=int, default=500, help="tokens that each turn adds")
    parser.add_argument("--output", type=int, default=16, help="tokens of each turn's answer")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--vocab", type=int, default=19000, help="prompt ids stay below this")
    args = parser.parse_args()

    def words(count: int) -> list[int]:
        return random.choices(range(256, args.vocab), k=count)  # Unseeded, so that no run finds them cached.

    async with aiohttp.ClientSession(args.url, read_bufsize=1 << 22) as http:
        async with http.get("/v1/models") as reply:
            model = (await reply.json())["data"][0]["id"]

        async def first_token_ms(prompt: list[int], tokens: int, after_s: float = 0) -> int:
            await asyncio.sleep(after_s)
            sent = time.perf_counter()
            (first, _), *_ = await complete(http, model, prompt, tokens)
            return round(1e3 * (first - sent))

        context = words(args.context)
        await first_token_ms(context, 1)
        turn_alone_ms = await first_token_ms(context + words(args.new), args.output)
        cold_alone_ms = await first_token_ms(words(args.cold), 1)
        spacing_s = cold_alone_ms / 1e3 / (args.turns + 1)
        turns = [
            first_token_ms(context + words(args.new), args.output, spacing_s * (turn + random.uniform(0.5, 1)))
            for turn in range(args.turns)
        ]
        cold_ms, *turns_ms = await asyncio.gather(first_token_ms(words(args.cold), 1), *turns)
    print(
        json.dumps(dict(turn_alone_ms=turn_alone_ms, turns_ms=turns_ms, cold_alone_ms=cold_alone_ms, cold_ms=cold_ms))
    )


if __name__ == "__main__":
    asyncio.run(main())
