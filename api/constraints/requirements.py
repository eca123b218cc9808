"""What a request asks of its answer's shape, however it is spelled."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from braid.api.dialects.body import convert
from braid.api.dialects.conversation import Chat
from braid.api.dialects.schema import Function, Json, RequestOptions, StructuredOutputs
from braid.api.dialects.tools import checked_size
from braid.api.errors import ApiError
from braid.api.parsing.formats import CallFormat


class _Schema(msgspec.Struct):
    schema: Json | None = None
    strict: bool | None = None


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: _Schema | None = None
    schema: Json | None = None  # Where some servers take it.


@dataclass(frozen=True)
class Requirements:
    """All that one grammar must enforce."""

    constraint: StructuredOutputs | None = None
    strict: bool = True  # Whether the constraint must be enforced in full.
    form: CallFormat | None = None
    functions: tuple[Function, ...] = ()  # Those that may be called.
    enforced: frozenset[str] = frozenset()  # The names of those whose arguments are held to their schemas.
    forced: bool = False  # Whether the answer must be calls.
    parallel: bool = True


def requirements_of(options: RequestOptions, form: CallFormat | None, *, strict_tools: bool) -> Requirements | None:
    """For the request's constraint and its forced, allowed or strict tools. None if the model may say anything."""
    constraint, strict = _constraint_of(options)
    alone = Requirements(constraint, strict) if constraint else None
    if not isinstance(options, Chat) or not (functions := options.callable_functions()):
        return alone
    if form is None:
        raise ApiError("This model's chat template writes tool calls in a format that is not supported", "tools")
    choice = options.tool_choice
    forced = choice.mode == "required"
    restricted = len(functions) < len(options.tools.available)
    if constraint and constraint.json is None:  # It governs the whole answer, calls included.
        enforced = frozenset(function.name for function in functions if function.strict)
        if forced:
            raise ApiError("A forced tool call can be combined only with a JSON format", "tool_choice")
        if not (enforced or restricted):
            return alone
        if constraint.choice is None:
            cause = f"The strict tool {min(enforced)!r}" if enforced else "allowed_tools"
            raise ApiError(f"{cause} can be combined only with a JSON format or a list of choices", "tools")
        return Requirements(constraint, strict, form, tuple(functions), enforced)
    if constraint and form.opens_with_text and not forced:
        raise ApiError(
            "This model's tool calls are plain JSON, so a JSON format beside tools is not supported", "tools"
        )
    enforced = frozenset(function.name for function in functions if forced or function.strict or strict_tools)
    if not (constraint or enforced or restricted):
        return None
    parallel = options.parallel_tool_calls and not choice.named
    return Requirements(constraint, strict, form, tuple(functions), enforced, forced, parallel)


def _constraint_of(options: RequestOptions) -> tuple[StructuredOutputs | None, bool]:
    """The one constraint among `response_format`, `structured_outputs` and their aliases, and whether it is strict."""
    structured = options.structured_outputs or StructuredOutputs()
    for name in ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern"):
        if getattr(structured, name):
            raise ApiError.unsupported(f"structured_outputs.{name}")
    given = [
        structured,
        StructuredOutputs(
            json=options.guided_json,
            regex=options.guided_regex,
            choice=options.guided_choice,
            grammar=options.guided_grammar,
        ),
        StructuredOutputs(json=options.json_schema, regex=options.regex, grammar=options.ebnf),
    ]
    strict = True
    if options.response_format is not None:
        form = convert(options.response_format, _Format, "response_format")
        if form.schema is not None and form.json_schema is None and form.type.startswith("json"):
            given.append(StructuredOutputs(json=form.schema))
        elif form.type == "json_schema":
            if form.json_schema is None or form.json_schema.schema is None:
                raise ApiError("A json_schema format needs a schema", "response_format")
            given.append(StructuredOutputs(json=form.json_schema.schema))
            strict = bool(form.json_schema.strict)
        elif form.type == "structural_tag":
            given.append(StructuredOutputs(structural_tag=options.response_format))
        elif form.type == "json_object":
            given.append(StructuredOutputs(json_object=True))
    fields = [(name, value) for one in given for name, value in msgspec.structs.asdict(one).items()]
    fields = [(name, value) for name, value in fields if value is not None and value is not False]
    if len(fields) > 1 or (options.structured_outputs and not fields):
        raise ApiError("Give exactly one constraint in response_format or structured_outputs", "structured_outputs")
    if not fields:
        return None, strict
    [(name, value)] = fields
    checked_size(value, "The schema or grammar", "structured_outputs")
    if name == "json_object":
        return StructuredOutputs(json={"type": "object"}), strict
    return StructuredOutputs(**{name: value}), strict
