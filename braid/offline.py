"""The engine from Python, without Ray. Each rank is a subprocess, so the caller never imports torch."""

import asyncio
import atexit
import itertools
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, cast

import msgspec

from braid.api.prompt.checkpoint import end_tokens, read_tokenizer
from braid.config import Config
from braid.files import checkpoint_folder, pin_revision
from braid.placement.ranks import local_locations
from braid.protocol import (
    Abort,
    Command,
    EngineInfo,
    Finish,
    Ids,
    Logprob,
    Output,
    Request,
    ResetPrefixCache,
    Sampling,
    Stats,
    Update,
    decoder_of,
    encode,
    packed,
)
from braid.workers.preflight import check_driver
from braid.workers.process import run_in_process
from braid.workers.supervisor import EngineError, Supervisor

Prompt = str | Sequence[int]


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # With the stop token, if one ended it.
    text: str = ""  # Without special tokens. Empty if the checkpoint has no tokenizer.json.
    finish: Finish | None = None
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # For every prompt token but the first.
    cached_tokens: int = 0


class Engine:
    """A loaded model. Threads may share it, and their prompts are batched together.

        with braid.Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
            [completion] = engine.generate(["The capital of France is"], max_tokens=8)

    Takes a `Config`, or a model and the other settings by name. Raises ConfigError for settings or a checkpoint that
    cannot be served, and from any method EngineError once a rank is lost.
    """

    def __init__(self, model: str | Path | Config, **settings: Any) -> None:
        base = model.model_dump() if isinstance(model, Config) else {"model": str(model)}
        self.config = Config.checked(**base | settings)
        check_driver(self.config)
        self.config = pin_revision(self.config)
        self.stats = Stats()  # As of the latest step.
        folder = checkpoint_folder(self.config, weights=False)
        self._tokenizer = read_tokenizer(folder) if (folder / "tokenizer.json").exists() else None
        self._end_tokens = end_tokens(folder, self._tokenizer)
        self._ids = map(str, itertools.count())
        self._inboxes: dict[str, SimpleQueue[Output | None]] = {}
        self._lock = threading.Lock()
        self._ended = ""
        self._loop = asyncio.new_event_loop()
        started: Future[EngineInfo] = Future()
        self._task = self._loop.create_task(self._supervise(started))
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=(self._task,), daemon=True)
        self._thread.start()
        atexit.register(self.close)
        try:
            self.info = started.result()
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling | Sequence[Sampling] = Sampling(),  # noqa: B008 (frozen)
        *,
        max_tokens: int = 16,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        stop_token_ids: Sequence[int] = (),
        ignore_eos: bool = False,
    ) -> list[Completion]:
        """Continue each prompt, text or token ids, as it stands: no chat template is applied.

        `logprobs` and `prompt_logprobs` ask for each token's logprob and that many of the likeliest.
        Raises ValueError, and drops the whole call, if the engine refuses a prompt.
        """
        if isinstance(prompts, str) or not all(hasattr(prompt, "__len__") for prompt in prompts):
            raise TypeError("prompts must be a list, each item text or a list of token ids")
        samplings = [sampling] * len(prompts) if isinstance(sampling, Sampling) else sampling
        if len(samplings) != len(prompts):
            raise ValueError(f"got {len(samplings)} sampling settings for {len(prompts)} prompts")
        stops = (*stop_token_ids, *(() if ignore_eos else self._end_tokens))
        options: dict[str, Any] = dict(stop_token_ids=stops, logprobs=logprobs, prompt_logprobs=prompt_logprobs)
        requests = [
            _checked(Request(next(self._ids), self._token_ids(prompt, number), max_tokens, each, **options))
            for number, (prompt, each) in enumerate(zip(prompts, samplings, strict=True))
        ]
        completions = {request.id: Completion() for request in requests}
        with closing(self._run(requests)) as outputs:
            for output in outputs:
                if output.finish == "error":
                    raise ValueError(f"prompt {list(completions).index(output.id)}: {output.error}")
                completion = completions[output.id]
                completion.tokens += output.tokens
                completion.logprobs += output.logprobs
                completion.prompt_logprobs += output.prompt_logprobs
                completion.cached_tokens, completion.finish = output.cached_tokens, output.finish
                if output.finish and self._tokenizer:
                    completion.text = self._tokenizer.decode(completion.tokens)
        return list(completions.values())

    def reset_prefix_cache(self) -> None:
        self._send([ResetPrefixCache()])

    def close(self) -> None:
        """Stop the ranks and free their memory."""
        atexit.unregister(self.close)
        with self._lock:
            if not self._ended:
                self._ended = "the engine is closed"
                self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _token_ids(self, prompt: Prompt, number: int) -> Ids:
        if not isinstance(prompt, str):
            try:
                return packed(cast(Any, prompt).tolist() if hasattr(prompt, "tolist") else list(prompt))
            except ValueError as error:
                raise ValueError(f"prompt {number}: {error}") from None
        if self._tokenizer is None:
            raise ValueError("the checkpoint has no tokenizer.json, so prompts must be token ids")
        return packed(self._tokenizer.encode(prompt).ids)

    def _run(self, requests: list[Request]) -> Generator[Output, None, None]:
        inbox: SimpleQueue[Output | None] = SimpleQueue()
        unfinished = {request.id for request in requests}
        self._inboxes.update(dict.fromkeys(unfinished, inbox))
        try:
            self._send(requests)
            while unfinished:
                if (output := inbox.get()) is None:
                    raise EngineError(self._ended)
                if output.finish:
                    unfinished.remove(output.id)
                yield output
        finally:
            for request in requests:
                del self._inboxes[request.id]
            with suppress(EngineError):
                self._send([Abort(each) for each in unfinished])

    def _send(self, commands: Sequence[Command]) -> None:
        def send() -> None:
            for command in commands:
                self._supervisor.send(command)

        with self._lock:
            if self._ended:
                raise EngineError(self._ended)
            self._loop.call_soon_threadsafe(send)

    def _deliver(self, update: Update) -> None:
        self.stats = update.stats
        for output in update.outputs:
            if inbox := self._inboxes.get(output.id):
                inbox.put(output)

    async def _supervise(self, started: Future[EngineInfo]) -> None:
        try:
            locations = local_locations(self.config)
            self._supervisor = Supervisor(self.config, self._deliver)
            started.set_result(await self._supervisor.start(locations, [run_in_process] * len(locations)))
            await self._supervisor.wait()
        except asyncio.CancelledError:
            await self._supervisor.close()
        except Exception as error:
            with self._lock:
                self._ended = str(error)
            if not started.done():
                started.set_exception(error)
        for inbox in list(self._inboxes.values()):
            inbox.put(None)


def _checked(request: Request) -> Request:
    """A struct does not check its types when it is made, and rank 0 must only ever get what it can decode."""
    try:
        return cast(Request, decoder_of(Request).decode(encode(request)))
    except (msgspec.ValidationError, TypeError, OverflowError) as error:
        raise ValueError(f"bad request: {error}") from None
