"""Validates a request, and turns it into what the engine and the parsers need."""

import dataclasses
import re
import secrets
from array import array
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
from msgspec.structs import replace

from braid.api import limits
from braid.api.constraints.requirements import Requirements, requirements_of
from braid.api.dialects.body import convert
from braid.api.dialects.conversation import Chat
from braid.api.dialects.schema import CompletionRequest, Json, RequestOptions
from braid.api.errors import ApiError, ContextOverflow
from braid.api.parsing.arguments import ArgumentTypes
from braid.api.parsing.calls import CallOptions
from braid.api.parsing.choice import ParseOptions
from braid.api.parsing.formats import END_THINK, THINK, CallFormat
from braid.api.prompt.checkpoint import read_json, special_tokens, template_source
from braid.api.prompt.escape import unescaped
from braid.api.prompt.template import Template
from braid.api.prompt.tokenizer import WORD_CHARS, Tokenizer
from braid.config import GENERATION_KEYS, SAMPLING_KEYS, Config, ConfigError
from braid.files import checkpoint_folder
from braid.protocol import MAX_BAD_WORD_TOKENS, EngineInfo, Ids, Request, Sampling, Thinking

SEED_STRIDE = 0x9E3779B97F4A7C15  # Keeps the choices of neighbouring seeds apart.
SMALLEST_TOP_P = 1e-9  # Any less, 0 included, keeps only the likeliest token.


@dataclass(frozen=True)
class Job:
    """What one HTTP request asks of the engines, and how to read their answer."""

    options: RequestOptions
    requests: list[Request]  # `n` in a row for each prompt.
    parsing: ParseOptions = field(default_factory=ParseOptions)
    requirements: Requirements | None = None  # For a grammar, which the requests do not have yet.
    prompt_text: str = ""
    context_left: int | None = None  # Tokens, where it is the context rather than `max_tokens` that ends the answer.

    @property
    def prompts(self) -> list[Ids]:
        return [request.prompt for request in self.requests[:: self.options.n]]

    def with_id_and_grammar(self, name: str, grammar: str | None) -> "Job":
        """With the HTTP request's id in its requests', for the logs, and the grammar that compiled."""
        requests = [
            replace(one, id=f"{name}-{number}", sampling=replace(one.sampling, grammar=grammar))
            for number, one in enumerate(self.requests)
        ]
        return dataclasses.replace(self, requests=requests)


class InputProcessor:
    """Its methods may take long, and may run in several threads at once."""

    def __init__(self, config: Config) -> None:
        folder = checkpoint_folder(config, weights=False)
        self.tokenizer = Tokenizer(folder)
        source = template_source(config, folder)
        special = special_tokens(folder)
        variables = config.default_chat_template_kwargs
        self.template = Template(source, special, variables, self.tokenizer.markup) if source else None
        self._defaults = generation_defaults(read_json(folder, "generation_config"), config.override_generation_config)
        self._config = config

    def prompt(self, chat: Chat, max_model_len: int | None = None) -> tuple[str, Ids]:
        """A conversation's escaped text and its tokens. Only `max_model_len` bounds their length, and that loosely."""
        if self.template is None:
            raise ApiError("This model has no chat template. Use /v1/completions, or set chat_template on the server")
        if most := _bound_before_truncation(chat, max_model_len):
            # Rendering copies a text several times, at up to four bytes a character. Every template shows the newest.
            for message in takewhile(lambda message: message.role in ("user", "tool"), reversed(chat.messages)):
                for part in message.parts:
                    if isinstance(part, str) and len(part) > max(WORD_CHARS * most, limits.LARGE_BODY_BYTES):
                        self.encode(part, chat, most)  # Nearly always an overflow.
        text = self.template.render(chat)
        return text, self.encode(text, chat, max_model_len)

    def encode(self, text: str, body: Chat | CompletionRequest, max_model_len: int | None = None) -> Ids:
        return self.tokenizer.encode(
            text,
            add_special_tokens=body.add_special_tokens,
            salt=body.cache_salt or "",
            max_model_len=_bound_before_truncation(body, max_model_len),
        )

    def chat(self, chat: Chat, info: EngineInfo) -> Job:
        text, tokens = self.prompt(chat, info.max_model_len)
        assert self.template is not None
        form = self.template.call_format
        wanted = requirements_of(chat, form, strict_tools=self._config.strict_tools)
        constraint = wanted.constraint if wanted else None
        wants_json = constraint is not None and constraint.json is not None
        calling = _calling(chat, form, wanted)
        markup = calling.form.example if calling else ""
        thinking = self._thinking(chat, text)
        parsing = ParseOptions(
            thinking=thinking,
            show_reasoning=chat.include_reasoning,
            calling=calling,
            markers=frozenset(token for marker, token in self.tokenizer.added.items() if marker in markup),
            verbatim=constraint is not None,
            json_or_calls=wants_json and chat.tool_choice.mode != "required",
        )
        sampling = replace(self._sampling(chat, info), thinking=thinking)
        logprobs = (chat.top_logprobs or 0) if chat.logprobs else None
        requests = self._requests(chat, [tokens], sampling, info, logprobs, chat.prompt_logprobs)
        left = info.max_model_len - len(requests[0].prompt)
        context_left = left if left < self._max_tokens(chat, info) else None
        return Job(chat, requests, parsing, wanted, unescaped(text), context_left)

    def completion(self, body: CompletionRequest, info: EngineInfo) -> Job:
        if len(body.prompts) * body.n > limits.SEQUENCES:
            raise ApiError(f"Prompts times n may be at most {limits.SEQUENCES}", "prompt")
        prompts = [
            self.encode(prompt, body, info.max_model_len)
            if isinstance(prompt, str)
            else check_ids(prompt, info, "prompt")
            for prompt in body.prompts
        ]
        wanted = requirements_of(body, None, strict_tools=False)
        scored = [count for count in (body.prompt_logprobs, body.logprobs if body.echo else None) if count is not None]
        sampling = self._sampling(body, info)
        requests = self._requests(body, prompts, sampling, info, body.logprobs, max(scored, default=None))
        return Job(body, requests, requirements=wanted)

    def truncated(self, prompt: Ids, options: RequestOptions, info: EngineInfo) -> Ids:
        if (keep := options.truncate_prompt_tokens) is None:
            return prompt
        if keep == -1:
            max_tokens = self._max_tokens(options, info)
            keep = info.max_model_len - (max(max_tokens, 1) if max_tokens < info.max_model_len else 1)
        return prompt[max(0, len(prompt) - keep) :] if options.truncation_side == "left" else prompt[:keep]

    def _max_tokens(self, options: RequestOptions, info: EngineInfo) -> int:
        wanted = (options.max_tokens, self._defaults.max_tokens, 16 if isinstance(options, CompletionRequest) else None)
        return next((count for count in wanted if count is not None), info.max_model_len)

    def _requests(
        self,
        options: RequestOptions,
        prompts: list[Ids],
        sampling: Sampling,
        info: EngineInfo,
        logprobs: int | None,
        prompt_logprobs: int | None,
    ) -> list[Request]:
        if options.stream_options and not options.stream:
            raise ApiError("stream_options needs stream: true", "stream_options")
        if options.stream and options.prompt_logprobs is not None:
            raise ApiError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        max_tokens = self._max_tokens(options, info)
        if options.min_tokens > max_tokens:
            raise ApiError(f"min_tokens ({options.min_tokens}) exceeds max_tokens ({max_tokens})", "min_tokens")
        stops = {*check_ids(options.stop_token_ids, info, "stop_token_ids")}
        stops.update(() if options.ignore_eos else self.tokenizer.end_ids)
        if options.min_tokens and sampling.allowed_token_ids and stops.issuperset(sampling.allowed_token_ids):
            raise ApiError("min_tokens bars every one of allowed_token_ids", "allowed_token_ids")
        requests = list[Request]()
        for prompt in prompts:
            prompt = _fitting(self.truncated(prompt, options, info), info.max_model_len)
            most = min(max(max_tokens, 1), info.max_model_len - len(prompt))
            for sample in range(options.n):
                seed = secrets.randbits(64) if options.seed is None else options.seed + sample * SEED_STRIDE
                signed_seed = (seed + 2**63) % 2**64 - 2**63
                own = replace(sampling, seed=signed_seed, min_tokens=min(options.min_tokens, most))
                request = Request(
                    id="",
                    prompt=prompt,
                    max_tokens=most,
                    sampling=own,
                    stop_token_ids=tuple(sorted(stops)),
                    logprobs=logprobs,
                    prompt_logprobs=None if sample else prompt_logprobs,
                    priority=options.priority or 0,
                    cache_salt=options.cache_salt or "",
                    session_id=options.session_id,
                )
                requests.append(request)
        if options.repeats_prompt:
            _check_echo(options, requests, prompt_logprobs or 0)
        return requests

    def _sampling(self, options: RequestOptions, info: EngineInfo) -> Sampling:
        values = {
            name: value
            for source in (self._defaults, options)
            for name in SAMPLING_KEYS
            if (value := getattr(source, name)) is not None
        }
        if 0 < values.get("temperature", 1) < 0.01:
            values["temperature"] = 0.01
        if not 0 < values.get("top_k", 0) < info.vocab_size:
            values["top_k"] = 0
        if values.get("top_p", 1) < SMALLEST_TOP_P:
            values |= {"top_p": 1.0, "top_k": 1}
        if not all(re.fullmatch(r"[0-9]{1,18}", key) for key in options.logit_bias):
            raise ApiError("The keys of logit_bias must be token ids", "logit_bias")
        bias = {int(key): max(-100.0, min(100.0, value)) for key, value in options.logit_bias.items()}
        check_ids(list(bias), info, "logit_bias")
        allowed = sorted({*check_ids(options.allowed_token_ids or [], info, "allowed_token_ids")})
        # A word is other tokens after a space.
        spellings = [spelling for word in options.bad_words for spelling in (word.lstrip(), f" {word.lstrip()}")]
        if not all(spellings):
            raise ApiError("bad_words cannot hold blank words", "bad_words")
        words = dict.fromkeys(tuple(self.tokenizer.encode(spelling)) for spelling in spellings)
        if any(len(word) > MAX_BAD_WORD_TOKENS for word in words):
            raise ApiError(f"A word in bad_words may be at most {MAX_BAD_WORD_TOKENS} tokens long", "bad_words")
        if allowed and all((token,) in words for token in allowed):
            raise ApiError("bad_words bars every one of allowed_token_ids", "allowed_token_ids")
        return Sampling(
            **values, logit_bias=bias, allowed_token_ids=tuple(allowed) or None, bad_words=tuple(filter(None, words))
        )

    def _thinking(self, chat: Chat, text: str) -> Thinking | None:
        """None where the model cannot reason, or the prompt has already closed its reasoning."""
        start = self.tokenizer.added.get(THINK)
        end = self.tokenizer.added.get(END_THINK)
        if start is None or end is None:
            return None
        tail = text[-64:].rstrip()
        is_open = tail.endswith(THINK)
        if chat.continue_final_message:
            final = "".join(part for part in chat.messages[-1].parts if isinstance(part, str))
            is_open |= final.rfind(THINK) > final.rfind(END_THINK)
        if not is_open and (chat.continue_final_message or tail.endswith(END_THINK)):
            return None
        budget = chat.thinking_token_budget
        budget = self._config.thinking_token_budget if budget is None else budget
        return Thinking(start, end, is_open, None if budget is None or budget < 0 else min(budget, 2**31 - 1))


def _bound_before_truncation(options: RequestOptions, max_model_len: int | None) -> int | None:
    """None if truncation makes any prompt fit."""
    keep = options.truncate_prompt_tokens
    return None if keep is not None and max_model_len and keep < max_model_len else max_model_len


def _calling(chat: Chat, form: CallFormat | None, wanted: Requirements | None) -> CallOptions | None:
    if form is None or not chat.callable_functions():
        return None
    tools = {name: ArgumentTypes(tool.function.parameters) for name, tool in chat.tools.known.items()}
    guarded = frozenset[str]()
    if wanted and wanted.form:
        guarded = wanted.enforced.union(tools.keys() - {function.name for function in wanted.functions})
    return CallOptions(form, tools, chat.parallel_tool_calls, guarded)


def check_ids(tokens: list[int], info: EngineInfo, param: str) -> Ids:
    """Packs them first, since a buffer's largest is found a hundred times faster than a list's."""
    try:
        ids = array("I", tokens)
        if np.asarray(ids).max(initial=0) < info.vocab_size:
            return ids
    except TypeError:
        raise ApiError(f"{param} mixes token ids with other values", param) from None
    except OverflowError:
        pass
    raise ApiError(f"{param} holds a token id outside the vocabulary of {info.vocab_size}", param)


def _fitting(prompt: Ids, max_model_len: int) -> Ids:
    if not prompt:
        raise ApiError("The prompt is empty", "prompt")
    if len(prompt) >= max_model_len:
        raise ContextOverflow.of_tokens(len(prompt), max_model_len)
    return prompt


def _check_echo(options: RequestOptions, requests: list[Request], logprobs: int) -> None:
    """A completion repeats the prompt in each choice, and a chat once."""
    repeated, param = (requests[:1], "messages") if isinstance(options, Chat) else (requests, "prompt")
    if sum(len(request.prompt) for request in repeated) * (1 + logprobs) > limits.ECHOED:
        raise ApiError(f"The answer would repeat over {limits.ECHOED} prompt tokens and logprobs", param)


def generation_defaults(generation: Json, override: Json) -> RequestOptions:
    given = generation | override
    values = {name: given[name] for name in GENERATION_KEYS if given.get(name) is not None}
    try:
        return convert(values | {"max_tokens": values.get("max_new_tokens") or None}, RequestOptions)
    except ApiError as error:
        raise ConfigError(f"override_generation_config or generation_config.json: {error}") from None
