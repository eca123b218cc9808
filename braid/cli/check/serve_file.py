"""Reading a Serve config as `serve run` does, and naming the line of each fault."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from ray.serve import schema

from braid.config import Config, ConfigError

IMPORT_PATHS = ("braid.deployments:build_app", "braid.deployments.build_app")
DEPLOYMENTS = ("Ingress", "Replica")
VLLM_KEYS = {spelling for name in Config.model_fields for spelling in (name, name.replace("_", "-"))}
Place = tuple[str | int, ...]


def read_serve_file(path: Path) -> dict[str, Config]:
    """The settings of each Braid application, by its name. The file may also be a RayService that holds a config."""
    try:
        data = path.read_bytes()
        document = Document(path, data.decode())
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: it is not UTF-8, which is all that Serve reads") from None
    if inner := _inner_config(document.fields):
        document = Document(path, "\n" * document.lines["spec", "serveConfigV2"] + inner)
    if "applications" not in document.fields and document.fields.keys() & VLLM_KEYS:
        raise ConfigError(
            f"{path} holds flags, as vLLM's --config does, but a Serve config is needed. "
            "Give them to `braid serve` as flags, and --print-config writes one"
        )
    serve = document.validate(schema.ServeDeploySchema, (), document.fields)
    configs = {}
    for number, application in enumerate(serve.applications if serve else ()):
        if application.import_path in IMPORT_PATHS:
            place = "applications", number
            configs[application.name] = document.validate(Config, (*place, "args"), application.args)
            for at, deployment in enumerate(application.deployments):
                for key, cause in _faults_of(deployment, configs[application.name]):
                    document.blame((*place, "deployments", at, key), cause)
    if serve and not configs:
        document.blame(("applications",), f"none has import_path {IMPORT_PATHS[0]}")
    if document.faults:
        raise ConfigError("\n".join(document.faults))
    return configs


def _faults_of(deployment: schema.DeploymentSchema, config: Config | None) -> Iterator[tuple[str, str]]:
    """The overrides that Serve accepts, but then ignores or cannot start with. Each is a key and a cause."""
    given = deployment.model_dump(exclude_unset=True)
    if deployment.name not in DEPLOYMENTS:
        yield "name", f"use {' or '.join(DEPLOYMENTS)}"
    if given.get("user_config") is not None:
        yield "user_config", "Braid does not read it. Put settings under args"
    if deployment.name != "Replica":
        return
    scaling_is_off = "autoscaling_config" in given and given["autoscaling_config"] is None
    if given.get("num_replicas") is not None and not scaling_is_off:
        yield "num_replicas", "Replica scales itself. Set min_replicas and max_replicas of autoscaling, under args"
    for key in ("max_replicas_per_node", "gang_scheduling_config"):
        if given.get(key) is not None:
            yield key, "it cannot be combined with the placement group of a Replica"
    bundles = given.get("placement_group_bundles")
    if config and bundles and len(bundles) < config.rank_processes:
        yield "placement_group_bundles", f"give one for each of the {config.rank_processes} ranks"


def _inner_config(fields: object) -> str | None:
    """A RayService's."""
    match fields:
        case {"spec": {"serveConfigV2": str(text)}}:
            return text
    return None


class Document:
    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.lines = dict[Place, int]()
        self.faults = list[str]()
        with self._parsing(text):
            documents = list(zip(yaml.safe_load_all(text), yaml.compose_all(text, yaml.SafeLoader), strict=True))
        services = [document for document in documents if _inner_config(document[0])]
        if len(documents) > 1 and len(services) != 1:
            line = documents[1][1].start_mark.line + 1
            raise ConfigError(f"{path}, line {line}: a second document. Give one Serve config, or one RayService")
        if not documents or not isinstance((services or documents)[0][0], dict):
            raise ConfigError(f"{path}, line 1: a Serve config is a mapping with `applications`")
        self.fields, root = (services or documents)[0]
        with self._parsing(text):
            self._index(root, (), set())

    def blame(self, place: Place, cause: str) -> None:
        """Never with the value, which may be a key."""
        # A key that is missing or came through an anchor has no line, nor has pydantic's name for a branch of a union.
        while place and place not in self.lines:
            named = cause == "Field required" or self._holds(place)
            cause = f"{place[-1]}: {cause}" if named else cause
            place = place[:-1]
        name = next((f"{part}: " for part in reversed(place) if isinstance(part, str)), "")
        self.faults.append(f"{self.path}, line {self.lines.get(place, 1)}: {name}{cause}")

    def validate(self, model: type[BaseModel], place: Place, fields: dict[str, Any]) -> Any:
        try:
            parsed = model.model_validate(fields)
        except ValidationError as error:
            for fault in error.errors():
                cause = (
                    "unknown key" if fault["type"] == "extra_forbidden" else fault["msg"].removeprefix("Value error, ")
                )
                named = [(word,) for word in cause.split() if not fault["loc"] and (*place, word) in self.lines]
                self.blame((*place, *next(iter(named), fault["loc"])), cause)
            return None
        self._find_ignored(parsed, place, fields)
        return parsed

    def _holds(self, place: Place) -> bool:
        with suppress(LookupError, TypeError):
            reduce(getitem, place, self.fields)
            return True
        return False

    def _find_ignored(self, parsed: object, place: Place, given: Any) -> None:
        """Serve drops a misspelt key without a word."""
        if isinstance(parsed, list) and isinstance(given, list):
            for number, (part, value) in enumerate(zip(parsed, given, strict=False)):
                self._find_ignored(part, (*place, number), value)
        elif isinstance(parsed, BaseModel) and isinstance(given, dict):
            for key, value in given.items():
                if key in type(parsed).model_fields:
                    self._find_ignored(getattr(parsed, key), (*place, key), value)
                elif not str(key).startswith("x-"):  # A home for anchors.
                    self.blame((*place, str(key)), "unknown key, which Serve would ignore")

    def _index(self, node: yaml.Node, place: Place, seen: set[int]) -> None:
        if not isinstance(node, yaml.CollectionNode) or id(node) in seen:  # An alias stays at its own line.
            return
        seen.add(id(node))
        for number, item in enumerate(node.value):
            key, value = item if isinstance(node, yaml.MappingNode) else (item, item)
            inner = *place, key.value if isinstance(node, yaml.MappingNode) else number
            first = self.lines.get(inner)
            self.lines[inner] = key.start_mark.line + 1
            if first:
                self.blame(inner, f"it was already given on line {first}")
            self._index(value, inner, seen)

    @contextmanager
    def _parsing(self, text: str) -> Iterator[None]:
        try:
            yield
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            within = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
            if (pasted := text.find("\xa0")) >= 0:  # It looks like a space, and the fault shows on a later line.
                within += ". Line {} has a no-break space".format(text.count("\n", 0, pasted) + 1)
            raise ConfigError(f"{self.path}, line {line}: {error.problem}{within}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise ConfigError(
                f"{self.path}, line {line}: YAML does not allow the character U+{error.character:04X}"
            ) from None
        except (ValueError, RecursionError) as error:  # Such as a date that does not exist.
            raise ConfigError(f"{self.path}: {error}") from None
