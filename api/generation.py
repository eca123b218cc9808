"""One HTTP request's sequences on the backend, as one stream of deltas."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from braid.api import limits
from braid.api.backend import STOPPED, Unavailable
from braid.api.dialects.events import Delta, Usage
from braid.api.dialects.schema import Json
from braid.api.errors import ApiError
from braid.api.memory_budget import MemoryAccount
from braid.api.observability.entry import LogEntry, SequenceTimes
from braid.api.parsing.choice import ChoiceParser
from braid.api.prompt.processor import Job
from braid.api.prompt.tokenizer import Tokenizer
from braid.protocol import Logprob, Output, Request, Sampling

log = logging.getLogger("braid.api")


def _size_of(output: Output) -> int:
    """Roughly the bytes that it takes while it waits in a queue."""
    size = 500 + 40 * len(output.tokens)
    for logprobs in (output.logprobs, output.prompt_logprobs):
        if logprobs:
            size += len(logprobs) * (250 + 70 * len(logprobs[0].top_ids))
    return size


class Generation:
    def __init__(self, job: Job, tokenizer: Tokenizer, entry: LogEntry, model: str, account: MemoryAccount) -> None:
        self.job, self.tokenizer, self.id, self.model = job, tokenizer, entry.id, model
        self.created = int(time.time())
        self.usage = Usage(prompt=sum(map(len, job.prompts)))  # Up to the latest delta.
        self._entry, self._account = entry, account
        entry.usage = self.usage
        self.prompt_logprobs: dict[int, list[Logprob]] = {}  # By prompt, from its first delta on.
        self.extras: Json = {}  # Fields that every dialect adds to its answer. Final from the first delta on.

    async def deltas(
        self, generate: Callable[[Request], AsyncGenerator[Output, None]], ended: Callable[[], None]
    ) -> AsyncGenerator[Delta | None, None]:
        """Ends when every choice has. None comes every `KEEP_ALIVE_S`. Closing it aborts what still runs.

        `ended` is called as each sequence leaves the backend, however far behind the reader is.
        """
        job = self.job
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[tuple[int, Output | Exception] | None] = asyncio.Queue()
        pumps: dict[int, asyncio.Task[None]] = {}
        live: dict[int, ChoiceParser] = {}
        times: dict[int, SequenceTimes] = {}
        n = job.options.n
        unanswered = set(range(0, len(job.requests), n))

        async def pump(index: int) -> None:
            try:
                async with aclosing(generate(job.requests[index])) as outputs:
                    async for output in outputs:
                        times[index].note(output)
                        inbox.put_nowait((index, output))
                        self._account.add_unread(_size_of(output))
                        if output.finish:
                            return
                raise Unavailable("The engine stopped answering")
            except Exception as error:
                inbox.put_nowait((index, error))
            finally:
                ended()

        def start(index: int) -> None:
            live[index] = ChoiceParser(index, self.tokenizer, job.options, job.parsing, self.usage)
            times[index] = SequenceTimes()
            self._entry.sequences.append(times[index])
            pumps[index] = loop.create_task(pump(index))

        timer = loop.call_later(limits.KEEP_ALIVE_S, inbox.put_nowait, None)
        try:
            for index in sorted(unanswered):
                start(index)
            while live:
                if (item := await inbox.get()) is None:
                    timer = loop.call_later(limits.KEEP_ALIVE_S, inbox.put_nowait, None)
                    yield None
                    continue
                index, output = item
                if isinstance(output, Output):
                    self._account.add_unread(-_size_of(output))
                if index not in live:
                    continue
                output = self._checked(output, job.requests[index].sampling)
                if index in unanswered:
                    unanswered.remove(index)
                    self.usage.cached += output.cached_tokens
                    self.prompt_logprobs[index // n] = output.prompt_logprobs
                    for sibling in range(index + 1, index + n):  # Only now, so that they find the prompt cached.
                        start(sibling)
                delta = live[index].feed(output)
                if delta.finish:
                    times[index].finish = delta.finish
                    del live[index]
                    if not output.finish:
                        pumps[index].cancel(STOPPED)
                yield delta
        except Exception:
            for index in live:
                times[index].finish = "error"
            raise
        finally:
            timer.cancel()
            for index in live:
                pumps[index].cancel()
            await asyncio.shield(asyncio.gather(*pumps.values(), return_exceptions=True))

    def _checked(self, output: Output | Exception, sampling: Sampling) -> Output:
        if isinstance(output, Exception):
            raise output
        if output.finish == "error":
            message = output.error or "The engine refused the request"
            cause = message.partition(":")[0]  # The details may quote a grammar.
            log.error("request %s: the engine failed it: %s", self.id, cause)
            # With nothing that could exclude every token, the model's logits are at fault.
            masked = sampling.grammar or sampling.allowed_token_ids
            raise ApiError(message, status=500 if output.fault and not masked else 400)
        if output.finish == "abort":
            raise Unavailable(output.error or "The engine dropped the request")
        return output
