"""The strings that a schema allows, as a terminal for formats that write them without quotes."""

import json
import re
from itertools import pairwise

from llguidance import regex_to_lark

from braid.api.json_schema.branches import Branch
from braid.api.json_schema.bundle import Unenforceable
from braid.api.parsing.arguments import SPELLINGS

ANY_TEXT = "/(?s:.*)/"

_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:[0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_HOUR_MINUTE})"
_CLOCK_SPAN = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_CALENDAR_SPAN = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[A-Za-z0-9!#$%\&'*+/=?^_`{|}\~-]+"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_URI_CHAR = rf"(?:[A-Za-z0-9._\~!$\&'()*+,;=-]|%{_HEX}{{2}})"
_PATH_CHAR = f"(?:{_URI_CHAR}|[:@])"


def _groups(most: int) -> str:
    """Up to so many groups of an IPv6 address."""
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join([f"{_GROUP}(?::{_GROUP}){{7}}", *(f"{_groups(left)}::{_groups(7 - left)}" for left in range(8))])
_AUTHORITY = rf"(?:(?:{_URI_CHAR}|:)*@)?(?:{_URI_CHAR}*|\[(?:{_IPV6})\])(?::[0-9]*)?"
_SEGMENTS = f"(?:/{_PATH_CHAR}*)*"
_QUERY = f"(?:{_PATH_CHAR}|[/?])*"
# The formats that llguidance enforces inside JSON.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P(?:{_CALENDAR_SPAN}(?:{_CLOCK_SPAN})?|{_CLOCK_SPAN}|[0-9]+W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:(?://{_AUTHORITY}{_SEGMENTS}|/?(?:{_PATH_CHAR}+{_SEGMENTS})?)"
    rf"(?:\?{_QUERY})?(?:#{_QUERY})?",
}


def regex(pattern: str) -> str:
    return f"/(?:{regex_to_lark(pattern, 'dw')})/"


def mistakable(read_as: frozenset[str], end: str) -> str:
    """A regex for the bare texts that cannot be strings, where the parser tries the types `read_as` first.

    The lexer is greedy, and would never leave a string for JSON. So these are all texts that begin as an array or an
    object does, and those in which a whole scalar is followed by the first character of `end`, the value's end.
    """
    space = r"[ \t\r\n]*"
    ways = [f"{space}{opening}(?s:.*)" for name, opening in (("array", r"\["), ("object", r"\{")) if name in read_as]
    if scalars := "|".join(SPELLINGS[name] for name in sorted(read_as - {"string", "array", "object"})):
        ways += [f"{space}(?:{scalars}){space}", rf"(?:{scalars})\x{ord(end[0]):02x}(?s:.*)"]
    return "|".join(ways)


def bare_string(branch: Branch, barred: str, *, strict: bool) -> str | None:
    """None if no string fits. `barred`: a regex, or empty."""
    rules = []
    if (listed := branch.strings) is not None:
        listed = [text for text in listed if not (barred and re.fullmatch(barred, text))]
        if not listed:
            return None
        rules.append(f"({' | '.join(json.dumps(text, ensure_ascii=False) for text in listed)})")
    for pattern in branch.given("pattern"):
        rules.append(f"({' | '.join(map(_searching, _alternatives(pattern)))})")
    for name in branch.given("format"):
        if name in FORMATS:
            rules.append(regex(FORMATS[name]))
        elif strict:
            raise Unenforceable(f"the format {name[:40]!r} is unknown")
    shortest = max(branch.given("minLength"), default=0)
    longest = min(branch.given("maxLength"), default=None)
    if longest is not None and longest < shortest:
        return None
    if shortest or longest is not None:
        rules.append(f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/")
    allowed = " & ".join(rules) or ANY_TEXT
    return f"{allowed} & ~{regex(barred)}" if barred and listed is None else allowed


def _alternatives(pattern: str) -> list[str]:
    """A regex's top-level alternatives, each of which has its own anchors."""
    bars = [-1]
    depth = 0
    for part in re.finditer(r"\\.|\[(?:\\.|[^\]\\]){0,256}\]|[()|]", pattern, re.S):
        depth += {"(": 1, ")": -1}.get(part[0], 0)
        if part[0] == "|" and depth == 0:
            bars.append(part.start())
    return [pattern[start + 1 : end] for start, end in pairwise([*bars, len(pattern)])]


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    opened = pattern.startswith("^")
    closed = re.search(r"(?<!\\)(?:\\\\)*\$\Z", pattern) is not None
    core = regex(pattern[opened : len(pattern) - closed])
    return f"{'' if opened else ANY_TEXT} {core} {'' if closed else ANY_TEXT}"
