"""The flags of `braid serve`: one for each setting, spelt as vLLM spells it, and a few of its own."""

import argparse
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from braid.cli.serve import vllm
from braid.config import Config

DESCRIPTION = "Serve MODEL, a folder or a Hugging Face id, until Ctrl-C or SIGTERM."
EPILOG = "docs/settings.md explains each setting, and docs/from-vllm.md what becomes of vLLM's other flags."
DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000
KEY_VARIABLE = "VLLM_API_KEY"  # A recipe that sets it would otherwise be served to everyone.


@dataclass(frozen=True)
class Options:
    settings: dict[str, Any]
    notes: list[str]  # What became of vLLM's flags.
    config: Path | None
    host: str
    port: int
    api_keys: list[str]
    key_in_arguments: bool
    address: str | None
    print_config: bool
    log_file: Path | None
    ray_dashboard: bool


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Without the usage, which is a screen long."""
        self.exit(2, f"Error: {message}\n")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_flags(arguments: Sequence[str]) -> Options:
    """A misused flag ends the process with status 2. No message quotes a word that could be a key."""
    parser = _make_parser()
    words = _join_dotted([_respell(word) for word in _attach_keys(arguments)], parser)
    known = {flag for action in parser._actions for flag in action.option_strings}
    if unknown := [flag for word in words if (flag := _flag_in(word)) and flag not in known]:
        parser.error("\n".join(_describe_unknown(flag, known) for flag in unknown))
    given, extra = parser.parse_known_args(words)
    if extra:
        parser.error(f"{len(extra)} of the arguments belong to no flag. A switch takes no value, and JSON needs quotes")

    settings = {name: getattr(given, name) for name in Config.model_fields if hasattr(given, name)}
    if given.model_name:
        settings["model"] = given.model_name
    if len(names := settings.get("served_model_name", ())) == 1:
        settings["served_model_name"] = names[0]
    recipe = {name: getattr(given, name) for name in vllm.RULES if hasattr(given, name)}
    _check_combination(parser, given, settings, recipe)
    notes = vllm.translate(recipe, settings)
    return Options(
        settings=settings,
        notes=notes,
        config=given.config,
        host=DEFAULT_HOST if given.host is None else given.host,
        port=given.port or DEFAULT_PORT,
        api_keys=_api_keys(parser, given, settings),
        key_in_arguments=bool(given.api_key),
        address=given.address,
        print_config=given.print_config,
        log_file=given.log_file,
        ray_dashboard=given.ray_dashboard,
    )


def _make_parser() -> _Parser:
    usage = "braid serve MODEL [FLAG ...]\n       braid serve --config FILE"
    parser = _Parser("braid serve", usage, DESCRIPTION, EPILOG, allow_abbrev=False)
    add = parser.add_argument
    add("model_name", nargs="?", help=argparse.SUPPRESS)
    add("--host", help=f"the address to listen on (default: {DEFAULT_HOST}, which only this machine can reach)")
    add("--port", type=_port, help=f"default: {DEFAULT_PORT}")
    add("--api-key", nargs="+", action="extend", metavar="KEY", help=f"require a key (default: ${KEY_VARIABLE})")
    add("--config", type=Path, metavar="FILE", help="run a Serve config, in place of MODEL and its flags")
    add("--print-config", action="store_true", help="print the Serve config for these flags, and start nothing")
    add("--address", help="join the Ray cluster at HOST:PORT, or `auto`, instead of starting one")
    add("--log-file", type=Path, metavar="FILE", help="for Ray's output (default: in ~/.cache/braid/logs)")
    add("--no-ray-dashboard", dest="ray_dashboard", action="store_false", help="start sooner, without the dashboard")

    group = parser.add_argument_group("settings")
    for name, field in Config.model_fields.items():
        group.add_argument(flag_of(name), default=argparse.SUPPRESS, **_argument_for(name, field))
    for name, rule in vllm.RULES.items():
        spellings = [flag_of(name), *([flag_of(f"no_{name}")] if rule.negatable else [])]
        add(
            *spellings,
            nargs="+" if name in vllm.SEVERAL_VALUES else int(rule.takes_value),
            action=_Collect,
            default=argparse.SUPPRESS,
            help=argparse.SUPPRESS,
        )
    return parser


class _Collect(argparse.Action):
    """Keeps one of vLLM's flags as text. A switch is "true" or "false"."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        switch = "false" if str(option_string).startswith("--no-") else "true"
        setattr(namespace, self.dest, " ".join(values) or switch)


def _argument_for(name: str, field: FieldInfo) -> dict[str, Any]:
    """Values stay text wherever they can, and `Config` judges them."""
    default = field.default
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction, "help": "default: on" if default else ""}
    if isinstance(default, dict | BaseModel):
        return {"type": _json_object, "metavar": "JSON"}
    shown = "" if default is None or field.is_required() else f"default: {default}"
    if name == "served_model_name":
        return {"nargs": "+", "metavar": "NAME"}
    if get_origin(field.annotation) is tuple:
        return {"type": _json_list_or_word, "metavar": "JSON"}
    if get_origin(field.annotation) is Literal:
        return {"metavar": "|".join(map(str, get_args(field.annotation))), "help": shown}
    return {"metavar": "VALUE", "help": shown}


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("it must be a JSON object")
    return value


def _json_list_or_word(text: str) -> list[Any]:
    try:
        return json.loads(text) if text.startswith("[") else [text]
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None


def _port(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError("it must be from 1 to 65535")
    return int(text)


def _flag_in(word: str) -> str | None:
    return word.partition("=")[0] if re.match(r"--?[A-Za-z]", word) else None


def _attach_keys(arguments: Sequence[str]) -> list[str]:
    """A key that begins with one dash would be taken for a flag, and quoted as an unknown one."""
    words: list[str] = []
    for word in arguments:
        if words[-1:] in (["--api-key"], ["--api_key"]) and re.match(r"-[^-]", word):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def _respell(word: str) -> str:
    """vLLM takes `-tp` and `--tensor_parallel_size` for `--tensor-parallel-size`."""
    found = re.fullmatch(r"(--?[A-Za-z][\w-]*)(.*)", word, re.DOTALL)
    if not found:
        return word
    flag, rest = found.groups()
    return vllm.SHORT_FLAGS.get(flag, flag.replace("_", "-")) + rest


def _join_dotted(words: list[str], parser: _Parser) -> list[str]:
    """`--flag.a.b 1 --flag.c x` becomes `--flag '{"a": {"b": 1}, "c": "x"}'`, merged with the flag's own JSON."""
    dotted_flags = {flag.partition(".")[0] for word in words if "." in (flag := _flag_in(word) or "")}
    objects: dict[str, dict[str, Any]] = {flag: {} for flag in dotted_flags}
    rest, remaining = [], iter(words)
    for word in remaining:
        flag, *keys = (_flag_in(word) or "").split(".")
        if flag not in objects:
            rest.append(word)
            continue
        text = word.partition("=")[2] or next(remaining, "")
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        for key in reversed(keys):
            value = {key: value}
        if not text or not isinstance(value, dict):
            parser.error(f"{_flag_in(word)} needs a value" + ("" if keys else " that is a JSON object"))
        _merge(objects[flag], value)
    return [*rest, *(f"{flag}={json.dumps(value)}" for flag, value in objects.items())]


def _merge(into: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            _merge(into[key], value)
        else:
            into[key] = value


def _describe_unknown(flag: str, known: Iterable[str]) -> str:
    close = get_close_matches(flag, list(known), n=1, cutoff=0.75)
    hint = f"Did you mean {close[0]}?" if close else "`braid serve --help` lists the flags."
    return f"there is no flag {flag}. {hint}"


def _check_combination(
    parser: _Parser, given: argparse.Namespace, settings: dict[str, Any], recipe: dict[str, str]
) -> None:
    if given.config and (settings or recipe or given.host or given.port or given.api_key):
        parser.error("--config holds the model, the settings, the host and the port, so give none of them beside it")
    if not given.config and "model" not in settings:
        parser.error("name a model, as in `braid serve HuggingFaceTB/SmolLM2-135M-Instruct`")
    if given.model_name and hasattr(given, "model"):
        parser.error("the model is given twice, with and without --model")
    if given.host == "":
        parser.error("--host is blank")


def _api_keys(parser: _Parser, given: argparse.Namespace, settings: dict[str, Any]) -> list[str]:
    if given.api_key and "api_key_file" in settings:
        parser.error("give --api-key or --api-key-file, not both")
    if given.config or "api_key_file" in settings:
        return []
    keys = given.api_key or ([os.environ[KEY_VARIABLE]] if os.environ.get(KEY_VARIABLE) else [])
    if keys and (given.address or given.print_config):
        source = "--api-key" if given.api_key else KEY_VARIABLE
        parser.error(f"{source} lasts only as long as this command. Give --api-key-file, with a path on every node")
    return keys
