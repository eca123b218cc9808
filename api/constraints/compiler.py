"""Finds the grammar that enforces as much of a request's requirements as will compile."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from braid.api.constraints.grammar import Grammar, Strictness, parse_schema
from braid.api.constraints.requirements import Requirements
from braid.api.constraints.strings import regex
from braid.api.constraints.tags import structural_tag
from braid.api.constraints.trial import BadGrammar, TrialCompiler
from braid.api.dialects.schema import StructuredOutputs
from braid.api.errors import ApiError
from braid.api.json_schema.bundle import Unenforceable
from braid.api.prompt.tokenizer import Tokenizer

SEARCH_S = 5.0  # For trying schemas one by one. Those not reached by then are dropped, unless they are strict.
_FORMAT = ""  # Stands for the answer's own constraint among the names of tools.
_NO_ARGUMENTS = {"additionalProperties": False}


@dataclass(frozen=True)
class _Candidate:
    """One schema of a request whose grammar did not compile."""

    name: str
    strict: bool
    alone: Requirements

    def error(self, problem: object) -> ApiError:
        if self.name != _FORMAT:
            return ApiError(f"The schema of the strict tool {self.name!r} cannot be enforced: {problem}", "tools")
        return ApiError(f"The schema or grammar cannot be compiled: {problem}", "response_format")


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, in_thread: Callable[..., Awaitable[str]]) -> None:
        """`in_thread` runs a function off the event loop."""
        self._tokenizer = tokenizer
        self._in_thread = in_thread
        self._trial = TrialCompiler(tokenizer.opaque)

    async def grammar(self, wanted: Requirements) -> str:
        """A schema that is not strict gives way as far as it must. One that is strict gets a 400 that names it."""
        if wanted.form and wanted.constraint and (choices := wanted.constraint.choice):
            try:
                await self._trial.check_texts(await self.grammar(replace(wanted, constraint=None)), choices)
            except BadGrammar as problem:
                raise ApiError(f"A choice does not fit the strict or allowed tools: {problem}", "tools") from None
            wanted = Requirements(wanted.constraint)
        candidates = _candidates(wanted)
        levels: dict[str, Strictness] = {
            candidate.name: "strict" if candidate.strict else "lenient" for candidate in candidates
        }
        try:
            return await self._compile(wanted, levels)
        except BadGrammar as problem:
            if len(candidates) == 1 and candidates[0].strict:
                raise candidates[0].error(problem) from None

        dropped: dict[str, Strictness] = {
            candidate.name: "strict" if candidate.strict else "none" for candidate in candidates
        }
        deadline = time.monotonic() + SEARCH_S
        for candidate in candidates:
            in_time = time.monotonic() < deadline
            levels[candidate.name] = await self._strictest(candidate) if in_time else dropped[candidate.name]
        try:
            return await self._compile(wanted, levels)
        except BadGrammar:
            pass  # The schemas are too much together.
        try:
            return await self._compile(wanted, dropped)
        except BadGrammar as problem:
            raise ApiError(f"The strict schemas cannot be compiled together: {problem}", "tools") from None

    async def _strictest(self, candidate: _Candidate) -> Strictness:
        attempts: tuple[Strictness, ...] = ("strict",) if candidate.strict else ("lenient", "loose")
        for strictness in attempts:
            try:
                await self._compile(candidate.alone, {candidate.name: strictness})
                return strictness
            except BadGrammar as problem:
                if candidate.strict:
                    raise candidate.error(problem) from None
        return "none"

    async def _compile(self, wanted: Requirements, levels: dict[str, Strictness]) -> str:
        try:
            grammar = await self._in_thread(_grammar_text, Grammar(self._tokenizer), wanted, levels)
        except Unenforceable as problem:
            raise BadGrammar(str(problem)) from None
        return await self._trial.compile(grammar)


def _candidates(wanted: Requirements) -> list[_Candidate]:
    """The strict ones first, since they alone can fail the request."""
    candidates = [
        _Candidate(function.name, bool(function.strict), replace(wanted, functions=(function,), forced=True))
        for function in wanted.functions
        if function.name in wanted.enforced
    ]
    if wanted.constraint and not wanted.forced:
        candidates.append(_Candidate(_FORMAT, wanted.strict, Requirements(wanted.constraint, wanted.strict)))
    return sorted(candidates, key=lambda candidate: not candidate.strict)


def _grammar_text(grammar: Grammar, wanted: Requirements, levels: dict[str, Strictness]) -> str:
    """The whole grammar. A caller's own may still be GBNF."""
    constraint = wanted.constraint
    form = wanted.form
    if form is None:
        assert constraint is not None
        if constraint.grammar is not None:
            return constraint.grammar
        return grammar.finish(_answer(grammar, constraint, levels[_FORMAT]))
    arguments = {
        function.name: grammar.arguments(
            form.tagged, function.parameters or _NO_ARGUMENTS, levels.get(function.name, "none")
        )
        for function in wanted.functions
    }
    calls = grammar.calls(form, arguments, parallel=wanted.parallel)
    start = grammar.opened(form, calls, after_text=not wanted.forced and not constraint)
    if wanted.forced:
        return grammar.finish(start)
    answer = _answer(grammar, constraint, levels[_FORMAT]) if constraint else grammar.text_without(form.opener)
    return grammar.finish(f"{start} | {answer}")


def _answer(grammar: Grammar, constraint: StructuredOutputs, strictness: Strictness) -> str:
    if constraint.regex is not None:
        return regex(constraint.regex)
    if constraint.choice is not None:
        return " | ".join(grammar.literal(text) or '""' for text in constraint.choice)
    if constraint.structural_tag is not None:
        return structural_tag(grammar, parse_schema(constraint.structural_tag))
    assert constraint.json is not None
    return grammar.json(parse_schema(constraint.json), strictness)
