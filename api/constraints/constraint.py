"""What a request asks of its answer's shape, however it is spelled, and the one grammar that enforces it."""

from typing import Any, Literal

import msgspec

from braid.api import limits
from braid.api.constraints.grammar import Grammar, loaded, regex
from braid.api.constraints.tags import structural_tag
from braid.api.dialects.body import convert
from braid.api.dialects.schema import Chat, Constraint, Json, Named, Options
from braid.api.errors import ApiError
from braid.api.parsing.formats import CallFormat


class _Schema(msgspec.Struct):
    schema: Json | None = None
    strict: bool | None = None


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: _Schema | None = None


def grammar_of(options: Options, grammar: Grammar, form: CallFormat | None, *, strict_tools: bool) -> str | None:
    """For the request's constraint and its forced or strict tools. None if the model may say anything."""
    constraint, strict = constraint_of(options), _is_strict(options)
    if not isinstance(options, Chat):
        return _alone(grammar, constraint, strict=strict) if constraint else None
    choice = options.tool_choice
    functions = [tool.function for tool in options.tools if choice != "none"]
    if isinstance(choice, Named):
        functions = [function for function in functions if function.name == choice.function.name]
    forced = choice not in ("auto", "none")
    if forced and not functions:
        raise ApiError("tool_choice asks for a tool that is not in tools", "tool_choice")
    if functions and form is None:
        raise ApiError("This model's chat template writes tool calls in a format that is not supported", "tools")
    if constraint and (not functions or constraint.json is None):
        if forced:
            raise ApiError("A forced tool call can be combined only with a JSON format", "tool_choice")
        return _alone(grammar, constraint, strict=strict)
    held = [(function, forced or bool(function.strict) or strict_tools) for function in functions]
    if form is None or not (constraint or any(enforced for _, enforced in held)):
        return None
    calls = grammar.calls(form, held, parallel=options.parallel_tool_calls and not isinstance(choice, Named))
    start = grammar.opened(form, calls, after_text=not forced and not constraint)
    if not forced:
        answer = grammar.json(constraint.json, strict=strict) if constraint else grammar.text_without(form.opener)
        start += f" | {answer}"
    return grammar.finish(start)


def constraint_of(options: Options) -> Constraint | None:
    """The one constraint among `response_format`, `structured_outputs` and its `guided_` aliases."""
    given = [
        options.structured_outputs or Constraint(),
        Constraint(options.guided_json, options.guided_regex, options.guided_choice, options.guided_grammar),
    ]
    for name in ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern"):
        if getattr(given[0], name):
            raise ApiError(f"{name} is not supported", f"structured_outputs.{name}")
    if options.response_format is not None:
        form = convert(options.response_format, _Format, "response_format")
        if form.type == "json_schema":
            if form.json_schema is None or form.json_schema.schema is None:
                raise ApiError("A json_schema format needs a schema", "response_format")
            given.append(Constraint(json=form.json_schema.schema))
        elif form.type == "structural_tag":
            given.append(Constraint(structural_tag=options.response_format))
        elif form.type == "json_object":
            given.append(Constraint(json_object=True))
    fields = [(name, value) for one in given for name, value in msgspec.structs.asdict(one).items()]
    fields = [(name, value) for name, value in fields if value is not None and value is not False]
    if len(fields) > 1 or (options.structured_outputs and not fields):
        raise ApiError("Give exactly one constraint in response_format or structured_outputs", "structured_outputs")
    if not fields:
        return None
    check_size(fields[0][1], "structured_outputs")
    return Constraint(json={"type": "object"}) if fields[0][0] == "json_object" else Constraint(**dict(fields))


def _is_strict(options: Options) -> bool:
    """A request's constraint is, unless its `response_format` says otherwise."""
    form = convert(options.response_format or {"type": "text"}, _Format, "response_format")
    return form.json_schema is None or form.json_schema.strict is not False


def check_size(schema: Any, param: str) -> int:
    if (size := len(msgspec.json.encode(schema))) > limits.SCHEMA_BYTES:
        raise ApiError(f"A schema or grammar in {param} exceeds {limits.SCHEMA_BYTES} bytes", param)
    return size


def _alone(grammar: Grammar, constraint: Constraint, *, strict: bool) -> str:
    """The whole grammar for a constraint that stands alone. The caller's own may still be GBNF."""
    if constraint.grammar is not None:
        return constraint.grammar
    if constraint.regex is not None:
        return grammar.finish(regex(constraint.regex))
    if constraint.choice is not None:
        return grammar.finish(" | ".join(grammar.literal(text) or '""' for text in constraint.choice))
    if constraint.structural_tag is not None:
        return grammar.finish(structural_tag(grammar, loaded(constraint.structural_tag)))
    return grammar.finish(grammar.json(constraint.json, strict=strict))
