"""`structural_tag`: an answer's shape as a tree of formats, under xgrammar's names.

llguidance's lexer is greedy, so free text must know the fixed text that ends it. Hence a format is built from the back:
it takes the continuations that may follow it, and gives those that start with it.
"""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from braid.api import limits
from braid.api.constraints.grammar import Grammar
from braid.api.constraints.strings import ANY_TEXT, regex
from braid.api.dialects.body import convert
from braid.api.dialects.schema import Count, CountOrOff, Json
from braid.api.errors import ApiError
from braid.api.parsing.formats import DEEPSEEK_V3_2, GLM, QWEN_3_5

_STYLES = {"glm_xml": GLM.tagged, "qwen_xml": QWEN_3_5.tagged, "deepseek_xml": DEEPSEEK_V3_2.tagged}
MAX_CONTINUATIONS = 256  # More are joined, so that building takes linear time.
_SOME = Meta(min_length=1)
Markers = Annotated[list[str], Meta(max_length=limits.TOOLS)]


class Const(Struct, tag="const_string"):
    value: str


class Schema(Struct, tag="json_schema"):
    json_schema: Json | bool
    style: Literal["json", "glm_xml", "qwen_xml", "deepseek_xml"] = "json"


class Text(Struct, tag="any_text"):
    excludes: Markers = []


class Regex(Struct, tag="regex"):
    pattern: str


class SequenceFormat(Struct, tag="sequence"):
    elements: "Annotated[list[Format], _SOME]"


class Or(SequenceFormat, tag="or"):
    pass


class Repeat(Struct, tag="repeat"):
    content: "Format"
    min: Count = 0
    max: CountOrOff = -1


class Star(Repeat, tag="star"):
    pass


class Plus(Repeat, tag="plus"):
    min: Count = 1


class Optional(Repeat, tag="optional"):
    max: CountOrOff = 1


class Tag(Struct, tag="tag"):
    begin: str
    content: "Format"
    end: str | Annotated[list[str], _SOME]


class Separated(Struct, tag="tags_with_separator"):
    tags: Annotated[list[Tag], _SOME]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


class Triggered(Struct, tag="triggered_tags"):
    tags: list[Tag]
    triggers: Markers
    at_least_one: bool = False
    stop_after_first: bool = False
    excludes: Markers = []


Format = (
    Const | Schema | Text | Regex | SequenceFormat | Or | Repeat | Star | Plus | Optional | Tag | Separated | Triggered
)


class _Structure(Struct):
    begin: str
    schema: Json
    end: str


class _Root(Struct):
    format: Format | None = None
    structures: list[_Structure] | None = None  # With `triggers`, the older form.
    triggers: Markers = []


class Continuation(NamedTuple):
    """How an answer goes on: fixed text, then an expression. With neither, it ends."""

    text: str = ""
    rest: str = ""


_ELSEWHERE = [Continuation("", '""')]  # After one round of a loop, whose caller writes what follows.


def structural_tag(grammar: Grammar, given: Json) -> str:
    root = convert(given, _Root, "structural_tag")
    if root.structures is not None and root.format is None:
        root.format = Triggered([Tag(s.begin, Schema(s.schema), s.end) for s in root.structures], root.triggers)
    elif root.structures is not None or root.format is None:
        raise ApiError("A structural_tag needs either format, or structures and triggers", "structural_tag")
    return _Builder(grammar).rule(root.format, [Continuation()])


class _Builder:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar

    def rule(self, shape: Format, after: list[Continuation]) -> str:
        return self._joined(self._continuations(shape, after))

    def _joined(self, ways: list[Continuation]) -> str:
        options = (f"{self._grammar.literal(text)} {rest}".strip() or '""' for text, rest in ways)
        return self._grammar.rule(" | ".join(options))

    def _continuations(self, shape: Format, after: list[Continuation]) -> list[Continuation]:
        grammar = self._grammar
        match shape:
            case Const(value):
                return [Continuation(value, self._joined(after))] if value else after
            case Schema(schema, style):
                schema = schema if isinstance(schema, dict) else {} if schema else {"enum": []}
                tags = _STYLES.get(style)
                value = grammar.arguments(tags, schema, "strict") if tags else grammar.json(schema, "strict")
                return [Continuation("", f"{value} {self._joined(after)}")]
            case Text(excludes):
                return self._free(excludes, after)
            case Regex(pattern):
                return [Continuation("", f"{grammar.ended(regex(pattern), text)} {rest}") for text, rest in after]
            case Or(elements):
                return [way for element in elements for way in self._continuations(element, after)]
            case SequenceFormat(elements):
                for element in reversed(elements):
                    after = list(dict.fromkeys(self._continuations(element, after)))
                    after = after if len(after) <= MAX_CONTINUATIONS else [Continuation("", self._joined(after))]
                return after
            case Repeat(content, least, most):
                if 0 <= most < least:
                    raise ApiError("A repeat's min exceeds its max", "structural_tag")
                counts = f"{{{least},{'' if most < 0 else most}}}"
                return (
                    [Continuation("", f"{self.rule(content, _ELSEWHERE)}{counts} {self._joined(after)}")]
                    if most
                    else after
                )
            case Tag(begin, content, end):
                ends = Or([Const(text) for text in ([end] if isinstance(end, str) else end)])
                return self._continuations(SequenceFormat([Const(begin), content, ends]), after)
            case Separated(tags, separator, at_least_one, stop_after_first):
                one = self._continuations(Or([*tags]), _ELSEWHERE)
                more = "" if stop_after_first else f"({grammar.literal(separator)} {self._joined(one)})*"
                ways = [Continuation(text, f"{rest} {more} {self._joined(after)}") for text, rest in one]
                return ways if at_least_one else ways + after
            case Triggered():
                return self._triggered(shape, after)

    def _triggered(self, shape: Triggered, after: list[Continuation]) -> list[Continuation]:
        grammar = self._grammar
        barred = [*shape.triggers, *shape.excludes]
        at_once = list[Continuation]()
        in_text = list[Continuation]()
        for tag in shape.tags:
            trigger = next((trigger for trigger in shape.triggers if trigger and tag.begin.startswith(trigger)), None)
            if trigger is None:
                raise ApiError("Each tag must begin with one of the triggers", "structural_tag")
            [whole] = self._continuations(tag, _ELSEWHERE)
            lead = grammar.ended(ANY_TEXT, trigger, *barred, *(way.text for way in after))
            at_once.append(whole)
            in_text.append(Continuation("", f"{lead} {grammar.literal(tag.begin[len(trigger) :])} {whole.rest}"))
        if shape.stop_after_first:
            then = self._joined(after)
        else:
            then = f"{self._joined(in_text)}* {self._joined(self._free(barred, after))}"
        if shape.at_least_one:
            return [Continuation(text, f"{rest} {then}") for text, rest in at_once]
        if shape.stop_after_first:
            return [Continuation("", f"{self._joined(in_text)} {then}"), *self._free(barred, after)]
        return [Continuation("", then)]

    def _free(self, barred: list[str], after: list[Continuation]) -> list[Continuation]:
        if any(rest and not text for text, rest in after):
            raise ApiError("Free text must come last, or before fixed text", "structural_tag")
        barred = [*barred, *(way.text for way in after)]
        return [Continuation("", f"{self._grammar.ended(ANY_TEXT, text, *barred)} {rest}") for text, rest in after]
