"""How each family writes a tool call: exact text for grammars, and tolerant patterns for the parser."""

from dataclasses import dataclass, replace

from braid.api.dialects.schema import TOOL_NAME

THINK = "<think>"
END_THINK = "</think>"
NAME = rf"(?P<name>{TOOL_NAME})"
KEY = r'(?P<key>[^<>"\n]*)'
_JSON_NAME = r'\{(?:"type": "function", )?"name"\s*:\s*'
_JSON_START = rf'{_JSON_NAME}"{NAME}"\s*,\s*"(?:parameters|arguments)"\s*:\s*(?=\{{)'
_JSON_MISMATCH = rf'{_JSON_NAME}(?:[^\s"]|"[^"]*"\s*(?:\}}|,\s*"(?!parameters"|arguments")[^"]*"))'


@dataclass(frozen=True)
class Tagged:
    """Arguments written one by one, strings bare and other values as JSON."""

    before_key: str
    after_key: str  # `{string}` stands for "true" or "false".
    after_value: str
    key_pattern: str  # Everything before the value.
    value_ends: tuple[str, ...]
    after_open_value: tuple[str, ...] = ()  # What may come next where the model has left out a value's end.
    damaged_key_pattern: str = "(?!)"  # As `key_pattern`, less one tag. It is not looked for inside a value.
    python_words: bool = False  # Whether the template writes None, True and False.

    @property
    def marks_strings(self) -> bool:
        return "{string}" in self.after_key


@dataclass(frozen=True)
class LooseStart:
    """A way to begin a call that ordinary text may have too. It counts only if it names one of the request's tools."""

    starts: tuple[str, ...]
    pattern: str  # From the first character of a start to the arguments.
    mismatch: str  # Matches from there once `pattern` no longer can, so that text is not held up.
    needs_closer: bool = False


@dataclass(frozen=True)
class CallFormat:
    """A pattern matches only once no further text could change its match, so that splits do not matter."""

    opener: str  # Where content ends.
    closer: str  # Where content resumes.
    before_name: str
    after_name: str
    after_arguments: str
    name_pattern: str  # From the opener, or from the call before it in a section, to the arguments.
    end_pattern: str
    tagged: Tagged | None = None  # None: the arguments are one JSON object.
    between: str = ""
    section_start: str = ""  # Before all of a turn's calls,
    section_end: str = ""  # and after them.
    last_pattern: str = r"\s*"  # All that a turn's last call needs of `end_pattern`.
    loose: LooseStart | None = None

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.opener, *(self.loose.starts if self.loose else ()))))

    @property
    def opens_with_text(self) -> bool:
        """Whether even `opener` may be ordinary text."""
        return self.loose is not None and self.opener in self.loose.starts

    def written(self, name: str, arguments: str) -> str:
        return self.before_name + name + self.after_name + arguments + self.after_arguments

    @property
    def example(self) -> str:
        """A turn of one call, which has all of the format's markup."""
        arguments = '{"KEY": "VALUE"}'
        if tags := self.tagged:
            arguments = f"{tags.before_key}KEY{tags.after_key.format(string='true')}VALUE{tags.after_value}"
        return self.section_start + self.written("NAME", arguments) + self.section_end


_GLM_TAGS = Tagged(
    before_key="<arg_key>",
    after_key="</arg_key><arg_value>",
    after_value="</arg_value>",
    key_pattern=r"\s*<arg_key>(?P<key>(?:(?!</?arg_).)*)</arg_key>\s*<arg_value>",
    value_ends=("</arg_value>",),
    after_open_value=("<arg_key>", "</tool_call>"),
    damaged_key_pattern=r"\s*(?:<arg_key>|(?=[\w.-]+</arg_key>\s*<arg_value>))(?P<key>[\w.-]+)"
    r"(?:</arg_key>\s*<arg_value>|<arg_value>|</arg_key>(?=\s*[^\s<]))",
)
GLM = CallFormat(
    opener="<tool_call>",
    closer="</tool_call>",
    before_name="<tool_call>",
    after_name="",
    after_arguments="</tool_call>",
    name_pattern=rf"\s*{NAME}\s*(?=<arg_key>|</tool_call>)",
    end_pattern=r"\s*(?:</tool_call>|(?=<tool_call>))",
    tagged=_GLM_TAGS,
)
GLM_4_5 = replace(
    GLM,
    after_name="\n",
    between="\n",
    tagged=replace(_GLM_TAGS, after_key="</arg_key>\n<arg_value>", after_value="</arg_value>\n"),
)
QWEN_3 = CallFormat(
    opener="<tool_call>",
    closer="</tool_call>",
    before_name='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n</tool_call>",
    name_pattern=rf'\s*\{{\s*"name"\s*:\s*"{NAME}"\s*(?:,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)|(?=\}}))',
    end_pattern=r"\s*\}?\s*(?:</tool_call>|(?=<tool_call>))",
    between="\n",
    loose=LooseStart(('{"name"',), _JSON_START, _JSON_MISMATCH, needs_closer=True),
)
LLAMA_3 = CallFormat(
    opener='{"name"',
    closer="}",
    before_name='{"name": "',
    after_name='", "parameters": ',
    after_arguments="}",
    name_pattern=_JSON_START,
    end_pattern=r"\s*\}(?:\s*;|(?=\s*[^\s;]))",
    between="; ",
    loose=LooseStart(('{"name"', '{"type": "function", "name"'), _JSON_START, _JSON_MISMATCH),
)
QWEN_3_5 = CallFormat(
    opener="<tool_call>",
    closer="</tool_call>",
    before_name="<tool_call>\n<function=",
    after_name=">\n",
    after_arguments="</function>\n</tool_call>",
    name_pattern=rf"\s*<function={NAME}[>\n]",
    end_pattern=r"\s*(?:</function>\s*)?(?:</tool_call>|(?=<tool_call>|<function=))|\s*</function>(?=\s*[^\s<])",
    loose=LooseStart(
        starts=("<function=",),
        pattern=rf"<function={NAME}>(?=\s*(?:<parameter=|</))",
        mismatch=r"<function=[^>]*>\s*[^\s<]",
    ),
    last_pattern=r"\s*(?:</function>\s*)?",
    between="\n",
    tagged=Tagged(
        before_key="<parameter=",
        after_key=">\n",
        after_value="\n</parameter>\n",
        key_pattern=rf"\s*<parameter={KEY}>(?:\n|(?=[^\n]))",
        value_ends=("\n</parameter>", "</parameter>"),
        after_open_value=(
            *(newline + tag for tag in ("<parameter=", "</function>", "</tool_call>") for newline in ("\n", "")),
            "\n<tool_call>",
        ),
        damaged_key_pattern=r"\s*<parameter=(?P<key>[\w.-]+)\n",
        python_words=True,
    ),
)
DEEPSEEK_V3_1 = CallFormat(
    opener="<｜tool▁calls▁begin｜>",
    closer="<｜tool▁calls▁end｜>",
    before_name="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    after_arguments="<｜tool▁call▁end｜>",
    name_pattern=rf"\s*<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>\s*(?=\S)",
    end_pattern=r"\s*<｜tool▁call▁end｜>",
    section_start="<｜tool▁calls▁begin｜>",
    section_end="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name="\n```json\n",
    after_arguments="\n```<｜tool▁call▁end｜>",
    name_pattern=rf"\s*<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\s*```json\s*(?=\S)",
    end_pattern=r"\s*```\s*<｜tool▁call▁end｜>",
    between="\n",
)
DEEPSEEK_V3_2 = CallFormat(
    opener="<｜DSML｜function_calls>",
    closer="</｜DSML｜function_calls>",
    before_name='<｜DSML｜invoke name="',
    after_name='">\n',
    after_arguments="</｜DSML｜invoke>\n",
    name_pattern=rf'\s*<｜DSML｜invoke name="{NAME}">',
    end_pattern=r"\s*</｜DSML｜invoke>",
    section_start="<｜DSML｜function_calls>\n",
    section_end="</｜DSML｜function_calls>",
    tagged=Tagged(
        before_key='<｜DSML｜parameter name="',
        after_key='" string="{string}">',
        after_value="</｜DSML｜parameter>\n",
        key_pattern=rf'\s*<｜DSML｜parameter name="{KEY}" string="(?P<string>true|false)">',
        value_ends=("</｜DSML｜parameter>",),
    ),
)


def format_of(rendered: str, name: str) -> CallFormat | None:
    """The format in which a template wrote a call to `name`."""
    for form in (GLM_4_5, GLM, QWEN_3, QWEN_3_5, DEEPSEEK_V3, DEEPSEEK_V3_1, DEEPSEEK_V3_2, LLAMA_3):
        if form.before_name + name + form.after_name in rendered:
            return form
    return None
