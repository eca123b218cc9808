"""A backend that says what a test tells it to, a byte-level checkpoint for it, and an in-process client."""

import asyncio
import json
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import cycle

from msgspec.structs import replace
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from braid.api.app import create_app
from braid.config import Config
from braid.protocol import EngineInfo, Logprob, Output, Request, decoder_of, encode
from tests.api import conformance
from tests.api.templates import TEMPLATES

END = "<|end|>"
SPECIAL = [END, "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>", "<|im_start|>", "<|im_end|>"]
SPECIAL += [f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")]
MARKERS = [f"<{s}{t}>" for t in ("think", "tool_call", "arg_key", "arg_value") for s in ("", "/")] + ["｜DSML｜"]
STRADDLING = [("Ń", "æ")]  # The last byte of 中 and the first of 文, as a byte-level vocabulary spells them.


def write_checkpoint(folder, template):
    """Only the files that the API reads. `template` is a family's name in TEMPLATES, Jinja source, or None."""
    words = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in STRADDLING]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, STRADDLING))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    ends = [tokenizer.token_to_id("<|observation|>")]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends, "top_p": 0.95}))
    if template:
        (folder / "chat_template.jinja").write_text(TEMPLATES.get(template, template), encoding="utf-8")
    return tokenizer


class Scripted:
    """Says `script`, then the end token, in outputs of the sizes in `runs`. An exception in `script` is raised."""

    def __init__(self, tokenizer, max_model_len):
        self.tokenizer, self.max_model_len = tokenizer, max_model_len
        self.script, self.runs, self.cached, self.replica, self.saved_states = ["Hi"], [1], 0, "a", 0
        self.requests, self.open, self.commands, self.up = [], 0, [], True
        self.admitted, self.stepped_s_ago = [], float("inf")

    def say(self, *script, runs=(1,)):
        """Items are text, lists of ids, exceptions, outputs to pass on, or events to wait for."""
        self.script, self.runs = script, runs

    def admission(self, sequences):
        self.admitted.append(sequences)
        return nullcontext(lambda: self.admitted.append(-1))

    async def generate(self, request):
        request = decoder_of(Request).decode(encode(request))  # A rank would not survive what fails here.
        self.requests.append(replace(request, prompt=request.prompt.tolist()))
        self.open += 1
        try:
            runs, count = cycle(self.runs), 0
            *script, last = self.script
            for item in [*script, last + END] if isinstance(last, str) else [*script, last, END]:
                if isinstance(item, Exception):
                    raise item
                if isinstance(item, asyncio.Event):
                    await item.wait()
                elif isinstance(item, Output):
                    yield item
                tokens = self.tokenizer.encode(item).ids if isinstance(item, str) else item
                while isinstance(tokens, list) and tokens:
                    size = min(next(runs), request.max_tokens - count)
                    run, tokens = tokens[:size], tokens[size:]
                    stop = next((i + 1 for i, token in enumerate(run) if token in request.stop_token_ids), None)
                    output = self._output(request, run[:stop], first=not count)
                    count += len(output.tokens)
                    output.finish = "stop" if stop else "length" if count == request.max_tokens else None
                    await asyncio.sleep(0)
                    yield output
                    if output.finish:
                        return
        finally:
            self.open -= 1

    def _output(self, request, tokens, first):
        def scores(tokens, top):
            """The given token is always the likeliest, and its value follows from its id."""
            ranked = [[(token + i) % 256 for i in range(top or 0)] for token in tokens]
            return [
                Logprob(-token / 1000, 1, [token, *ids[1:]][:top], [-token / 1000 - i for i in range(top)])
                for token, ids in zip(tokens, ranked, strict=True)
                if top is not None
            ]

        prompt = (
            scores(request.prompt[1:], request.prompt_logprobs) if first and request.prompt_logprobs is not None else []
        )
        return Output(request.id, tokens, scores(tokens, request.logprobs), prompt, self.cached, replica=self.replica)

    async def info(self):
        return EngineInfo(
            self.tokenizer.get_vocab_size() + 8, self.max_model_len, 8, 256, 64, 100, 0, self.saved_states
        )

    async def healthy(self):
        return self.up

    def idle_s(self):
        return self.stepped_s_ago

    async def metrics(self, key_name):
        return b"vllm:num_requests_running 0\n"

    async def control(self, command):
        self.commands.append(command)


@dataclass
class Reply:
    status: int = 0
    headers: dict = None
    body: bytes = b""
    complete: bool = False

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        """Each event's data, after checking its framing."""
        assert self.status == 200 and self.headers["content-type"].startswith("text/event-stream"), self.body
        assert self.body.endswith(b"\n\n")
        events = []
        for block in self.body.decode().split("\n\n")[:-1]:
            *name, data = block.split("\n")
            if not data.startswith(":"):
                assert data.startswith("data: ")
                events.append("[DONE]" if data == "data: [DONE]" else json.loads(data[6:]))
                assert name in ([], [f"event: {'type' in events[-1] and events[-1]['type']}"])
        return events


class Api:
    def __init__(self, folder, template="glm", max_model_len=32768, **settings):
        self.tokenizer = write_checkpoint(folder, template)
        self.backend = Scripted(self.tokenizer, max_model_len)
        self.app = create_app(Config(**dict(model=str(folder), served_model_name="m") | settings), self.backend)
        self.say = self.backend.say

    @property
    def request(self):
        return self.backend.requests[-1]

    @property
    def prompt(self):
        return self.tokenizer.decode(self.request.prompt, skip_special_tokens=False)

    async def call(self, path, body=None, headers=None, hang_up=None, reply=None, reading=None, method=None):
        """A POST, or without a body a GET. The client goes away once `hang_up` is set, and awaits `reading`."""
        reply, hang_up = reply or Reply(), hang_up or asyncio.Event()
        chunks = body if isinstance(body, list) else [body if isinstance(body, bytes) else json.dumps(body).encode()]
        chunks = list(chunks)

        async def receive():
            if chunks:
                return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}
            await hang_up.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            if reading:
                await reading.wait()
            if message["type"] == "http.response.start":
                assert not reply.status
                reply.status, reply.headers = message["status"], {k.decode(): v.decode() for k, v in message["headers"]}
                assert len(reply.headers) == len(message["headers"]), "a header is repeated"
            else:
                reply.body += message["body"]
                reply.complete = not message.get("more_body")

        path, _, query = path.partition("?")
        pairs = [(name.lower().encode(), value.encode()) for name, value in (headers or {}).items()]
        method = method or ("GET" if body is None else "POST")
        scope = dict(type="http", method=method, path=path, query_string=query.encode(), headers=pairs)
        await self.app(scope, receive, send)
        if reply.complete:
            conformance.check(path, reply)
        return reply

    def send(self, path, body=None, headers=None):
        return asyncio.run(self.call(path, body, headers))

    def chat(self, **fields):
        return self.send("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]} | fields)

    def answer(self, **fields):
        """The first choice, after checking that a stream carries the same."""
        whole = self.chat(**fields)
        assert whole.status == 200, whole.body
        choice = whole.json["choices"][0]
        message = choice["message"]
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
        answer = Answer(
            message.get("reasoning") or "",
            message["content"] or "",
            calls,
            choice["finish_reason"],
            whole.json["usage"],
        )
        assert gathered(self.chat(**fields, stream=True, stream_options={"include_usage": True})) == answer
        return answer


@dataclass
class Answer:
    reasoning: str
    content: str
    calls: list
    finish: str
    usage: dict


def gathered(reply):
    *chunks, last, done = reply.events
    assert done == "[DONE]" and last["choices"] == []
    assert len({(chunk["id"], chunk["created"], chunk["model"], chunk["object"]) for chunk in [*chunks, last]}) == 1
    choices = [chunk["choices"][0] for chunk in chunks]
    assert choices[0]["delta"] == {"role": "assistant", "content": ""}
    assert [bool(choice["finish_reason"]) for choice in choices] == [False] * (len(choices) - 1) + [True]
    answer = Answer("", "", [], choices[-1]["finish_reason"], last["usage"])
    for delta in (choice["delta"] for choice in choices):
        answer.reasoning += delta.get("reasoning", "")
        answer.content += delta["content"] or ""
        for call in delta.get("tool_calls", []):
            if "id" in call:
                assert call["type"] == "function"
                answer.calls.append((call["function"]["name"], ""))
            assert call["index"] == len(answer.calls) - 1
            answer.calls[-1] = (answer.calls[-1][0], answer.calls[-1][1] + call["function"]["arguments"])
    return answer


def tool(name, strict=None, **properties):
    """A tool whose arguments are all required. Each is a schema, or the name of a type."""
    properties = {key: {"type": value} if isinstance(value, str) else value for key, value in properties.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def call(name, **arguments):
    """A call as GLM writes it."""
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{pairs}</tool_call>"
