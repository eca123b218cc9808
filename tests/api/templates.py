"""Small chat templates, one for each way of writing a tool call, and the real ones where they are at hand."""

import json
from pathlib import Path

REAL = Path(__file__).resolve().parents[3] / "shared/reference/checkpoints"
REAL_NAMES = ["GLM-5.2", "GLM-5.3-Flash", "GLM-4.5", "Qwen3-0.6B", "Qwen3.5-35B-A3B"]
MORE_NAMES = ["GLM-4.7-Flash", "Qwen3-Coder-480B-FP8"]  # For the tests that name them.


def _template(call, before="", between="", after="", rules="", opening="<think>"):
    return (
        "{% if tools %}<|system|>{% for tool in tools %}{{ tool.function | tojson }}{% endfor %}{% endif %}"
        "{% for m in messages %}" + rules + "{% if m.role == 'tool' %}<|observation|>{{ m.content }}"
        "{% elif m.role == 'assistant' %}<|assistant|><think>{{ m.reasoning_content }}</think>{{ m.content }}"
        "{% if m.tool_calls %}{{ '" + before + "' }}{% for call in m.tool_calls %}{% set f = call.function %}"
        "{{ '' if loop.first else '" + between + "' }}" + call + "{% endfor %}{{ '" + after + "' }}{% endif %}"
        "{% elif m.role in ('system', 'user') %}<|{{ m.role }}|>{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>"
        "{{ '<think></think>' if enable_thinking is defined and not enable_thinking else '"
        + opening
        + "' }}{% endif %}"
    )


def _each(argument):
    return (
        "{% for k, v in f.arguments.items() %}{% set s = v if v is string else v | tojson %}"
        + argument
        + "{% endfor %}"
    )


_SYSTEM_FIRST = (
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('System must come first') }}{% endif %}"
)
_SECTION = dict(before="<｜tool▁calls▁begin｜>", after="<｜tool▁calls▁end｜>")
FAMILIES = {
    "glm": _template(
        "<tool_call>{{ f.name }}" + _each("<arg_key>{{ k }}</arg_key><arg_value>{{ s }}</arg_value>") + "</tool_call>"
    ),
    "glm4.5": _template(
        "<tool_call>{{ f.name }}\n"
        + _each("<arg_key>{{ k }}</arg_key>\n<arg_value>{{ s }}</arg_value>\n")
        + "</tool_call>",
        between="\n",
    ),
    "qwen3": _template(
        '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
        between="\n",
        opening="",
    ),
    "qwen3.5": _template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each("<parameter={{ k }}>\n{{ s }}\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
        rules=_SYSTEM_FIRST,
    ),
    "deepseek3": _template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name + '\n```json\n' + f.arguments }}\n```<｜tool▁call▁end｜>",
        between="\n",
        **_SECTION,
    ),
    "deepseek3.1": _template(
        "<｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}<｜tool▁call▁end｜>", **_SECTION
    ),
    "deepseek3.2": _template(
        '<｜DSML｜invoke name="{{ f.name }}">\n'
        + _each('<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">{{ s }}</｜DSML｜parameter>\n')
        + "</｜DSML｜invoke>\n",
        before="\n\n<｜DSML｜function_calls>\n",
        after="</｜DSML｜function_calls>",
    ),
}
TEMPLATES = FAMILIES | {
    "plain": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
}
# As Llama 3.1's: tools go in the first user message, and a turn has text or one call, in plain JSON.
TEMPLATES["llama3"] = (
    "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
    "{% if tools and not rest %}{{ raise_exception('No message to put the tools in') }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if tools and m is sameas rest[0] %}{{ tools | tojson }}{% endif %}"
    "{% if 'tool_calls' not in m %}{{ m.content }}"
    "{% elif m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}"
    '{% else %}{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPLATES |= {
    name: file.read_text("utf-8")
    for name in REAL_NAMES + MORE_NAMES
    if (file := REAL / name / "chat_template.jinja").exists()
}


def sample_calls(rng):
    """Random tools, and one to three calls that fit them, as (name, arguments)."""

    def text():
        return "".join(
            rng.choices(["a", " ", "\n", '"', "\\", "<", "</", "}", "中", "😀", "1", "true"], k=rng.randint(0, 8))
        )

    makers = {
        "string": text,
        "integer": lambda: rng.randint(-99, 10**12),
        "number": lambda: rng.randint(-99, 99) / 8,
        "boolean": lambda: rng.random() < 0.5,
        "array": lambda: [text(), None, 1][: rng.randint(0, 3)],
        "object": lambda: {text(): {"k": [text()]}},
    }
    tools, calls = [], []
    for name in rng.sample(["get", "get_all", "mcp__a.b-c"], rng.randint(1, 3)):
        types = {key: rng.choice(list(makers)) for key in rng.sample(["z", "a", "file_path", "é"], rng.randint(0, 4))}
        parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
        tools.append({"type": "function", "function": {"name": name, "parameters": parameters}})
        calls.append((name, {key: makers[kind]() for key, kind in types.items()}))
    return tools, calls


def said_by(api, tools, calls):
    """The text in which the template itself writes these calls."""
    made = [{"function": {"name": name, "arguments": json.dumps(one, ensure_ascii=False)}} for name, one in calls]
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "HERE", "tool_calls": made}]
    body = dict(messages=messages, tools=tools, add_generation_prompt=False)
    text = api.tokenizer.decode(api.send("/tokenize", body).json["tokens"], skip_special_tokens=False)
    return text.partition("HERE")[2].partition("<|im_end|>")[0].rstrip("\n")
