"""Finds the grammar that enforces as much of a request's requirements as will compile."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from braid.api.constraints.grammar import Grammar, Rigour, loaded
from braid.api.constraints.requirements import Requirements
from braid.api.constraints.strings import regex
from braid.api.constraints.tags import structural_tag
from braid.api.constraints.trial import BadGrammar, Trials
from braid.api.dialects.schema import StructuredOutputs
from braid.api.errors import ApiError
from braid.api.json_schema.bundle import Unenforceable
from braid.api.prompt.tokenizer import Tokenizer

SEARCH_S = 5.0  # For trying schemas one by one. Those not reached by then are dropped, unless they are strict.
_FORMAT = ""  # Stands for the answer's own constraint among the names of tools.
_NO_ARGUMENTS = {"additionalProperties": False}


@dataclass(frozen=True)
class _Suspect:
    """One schema of a request whose grammar did not compile."""

    name: str
    strict: bool
    alone: Requirements

    def blamed(self, problem: object) -> ApiError:
        if self.name != _FORMAT:
            return ApiError(f"The schema of the strict tool {self.name!r} cannot be enforced: {problem}", "tools")
        return ApiError(f"The schema or grammar cannot be compiled: {problem}", "response_format")


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, in_thread: Callable[..., Awaitable[str]]) -> None:
        """`in_thread` runs a function off the event loop."""
        self._tokenizer = tokenizer
        self._in_thread = in_thread
        self._trials = Trials(tokenizer.opaque)

    async def grammar(self, wanted: Requirements) -> str:
        """A schema that is not strict gives way as far as it must. One that is strict gets a 400 that names it."""
        if wanted.form and wanted.constraint and (choices := wanted.constraint.choice):
            try:
                await self._trials.check_texts(await self.grammar(replace(wanted, constraint=None)), choices)
            except BadGrammar as problem:
                raise ApiError(f"A choice does not fit the strict or allowed tools: {problem}", "tools") from None
            wanted = Requirements(wanted.constraint)
        suspects = _suspects(wanted)
        rigours: dict[str, Rigour] = {suspect.name: "strict" if suspect.strict else "lenient" for suspect in suspects}
        try:
            return await self._tried(wanted, rigours)
        except BadGrammar as problem:
            if len(suspects) == 1 and suspects[0].strict:
                raise suspects[0].blamed(problem) from None

        dropped: dict[str, Rigour] = {suspect.name: "strict" if suspect.strict else "none" for suspect in suspects}
        deadline = time.monotonic() + SEARCH_S
        for suspect in suspects:
            in_time = time.monotonic() < deadline
            rigours[suspect.name] = await self._most_rigour(suspect) if in_time else dropped[suspect.name]
        try:
            return await self._tried(wanted, rigours)
        except BadGrammar:
            pass  # The schemas are too much together.
        try:
            return await self._tried(wanted, dropped)
        except BadGrammar as problem:
            raise ApiError(f"The strict schemas cannot be compiled together: {problem}", "tools") from None

    async def _most_rigour(self, suspect: _Suspect) -> Rigour:
        attempts: tuple[Rigour, ...] = ("strict",) if suspect.strict else ("lenient", "loose")
        for rigour in attempts:
            try:
                await self._tried(suspect.alone, {suspect.name: rigour})
                return rigour
            except BadGrammar as problem:
                if suspect.strict:
                    raise suspect.blamed(problem) from None
        return "none"

    async def _tried(self, wanted: Requirements, rigours: dict[str, Rigour]) -> str:
        try:
            grammar = await self._in_thread(_written, Grammar(self._tokenizer), wanted, rigours)
        except Unenforceable as problem:
            raise BadGrammar(str(problem)) from None
        return await self._trials.passed(grammar)


def _suspects(wanted: Requirements) -> list[_Suspect]:
    """The strict ones first, since they alone can fail the request."""
    suspects = [
        _Suspect(function.name, bool(function.strict), replace(wanted, functions=(function,), forced=True))
        for function in wanted.functions
        if function.name in wanted.held
    ]
    if wanted.constraint and not wanted.forced:
        suspects.append(_Suspect(_FORMAT, wanted.strict, Requirements(wanted.constraint, wanted.strict)))
    return sorted(suspects, key=lambda suspect: not suspect.strict)


def _written(grammar: Grammar, wanted: Requirements, rigours: dict[str, Rigour]) -> str:
    """The whole grammar. A caller's own may still be GBNF."""
    constraint = wanted.constraint
    form = wanted.form
    if form is None:
        assert constraint is not None
        if constraint.grammar is not None:
            return constraint.grammar
        return grammar.finish(_answer(grammar, constraint, rigours[_FORMAT]))
    arguments = {
        function.name: grammar.arguments(
            form.tagged, function.parameters or _NO_ARGUMENTS, rigours.get(function.name, "none")
        )
        for function in wanted.functions
    }
    calls = grammar.calls(form, arguments, parallel=wanted.parallel)
    start = grammar.opened(form, calls, after_text=not wanted.forced and not constraint)
    if wanted.forced:
        return grammar.finish(start)
    answer = _answer(grammar, constraint, rigours[_FORMAT]) if constraint else grammar.text_without(form.opener)
    return grammar.finish(f"{start} | {answer}")


def _answer(grammar: Grammar, constraint: StructuredOutputs, rigour: Rigour) -> str:
    if constraint.regex is not None:
        return regex(constraint.regex)
    if constraint.choice is not None:
        return " | ".join(grammar.literal(text) or '""' for text in constraint.choice)
    if constraint.structural_tag is not None:
        return structural_tag(grammar, loaded(constraint.structural_tag))
    assert constraint.json is not None
    return grammar.json(loaded(constraint.json), rigour)
