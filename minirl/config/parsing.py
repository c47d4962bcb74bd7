"""YAML text as a tree whose scalars are still text."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from minirl.errors import InputError, first_line

MAX_CHARACTERS = 1_000_000
MAX_VALUES = 10_000  # keys and values, where an alias counts as all that it stands for
MAX_DEPTH = 8
TOO_LONG = f"is too long: a config has at most {MAX_CHARACTERS:,} characters"
NO_PATH = "it is too long for a path, or holds a NUL"
_TOO_MANY = f"a config has at most {MAX_VALUES:,} keys and values, with its aliases written out"


class Unquoted(str):
    """A scalar that was written without quotes, and so may mean a number or a boolean."""


class _Loader(yaml.SafeLoader):
    """Leaves every scalar but null as text, and refuses a key that is given twice."""

    yaml_implicit_resolvers: ClassVar[dict] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._count, self._sizes = 0, dict[Any, int]()

    def compose_node(self, parent: Any, index: Any) -> Any:
        before = self._count
        event: Any = self.peek_event()
        mark: Any = event.start_mark
        node: Any = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            if node not in self._sizes:
                raise yaml.MarkedYAMLError(problem=f"*{event.anchor} is inside itself", problem_mark=mark)
            self._count += self._sizes[node]
        else:
            self._count += 1
            self._sizes[node] = self._count - before
        if self._count > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=_TOO_MANY, problem_mark=mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, names = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be plain text", problem_mark=key.start_mark)
            if key.value in names:
                raise yaml.MarkedYAMLError(problem=f"{key.value:.100} is given twice", problem_mark=key.start_mark)
            names.add(key.value)
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        event: Any = self.peek_event()
        node = super().compose_scalar_node(anchor)
        if event.style is None and event.tag is None:
            node.value = Unquoted(node.value)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
            problem = f"{node.value!r:.100} is no !!{node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error


def parse_yaml(text: str, origin: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{origin} is too long: a config has at most {MAX_CHARACTERS:,} characters")
    # Indentation pasted from a web page has no-break spaces, which YAML would read as part of a key.
    text = re.sub(r"(?m)^[ \xa0]*(?:[\w.]+:\xa0)?", lambda match: match[0].replace("\xa0", " "), text)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise InputError(f"{origin}{line}: {problem}") from error
    except RecursionError as error:
        raise InputError(f"{origin} is nested more than {MAX_DEPTH} deep") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the scanner's own, for an escape such as \U00110000
        raise InputError(f"{origin}: {first_line(error)}") from error


def dump_yaml(tree: Any) -> str:
    """Return YAML in which text that could be read as a number or a boolean has quotes."""

    class Dumper(yaml.SafeDumper):
        def represent_str(self, text: str) -> yaml.ScalarNode:
            return self.represent_scalar("tag:yaml.org,2002:str", text, None if scalar(text) == text else "'")

    Dumper.add_representer(str, Dumper.represent_str)
    return yaml.dump(tree, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def scalar(text: str) -> Any:
    """Return the number or boolean that OmegaConf reads unquoted `text` as, or else the text."""
    if re.fullmatch(r"[-+.\d][\w+.:-]{0,100}|[a-zA-Z]{2,5}", text):
        with contextlib.suppress(ValueError, yaml.YAMLError, OmegaConfBaseException):
            if isinstance(value := OmegaConf.from_dotlist([f"value={text}"]).value, int | float):
                return value
    return str(text)


def checked(tree: Any, origin: str) -> Any:
    """A copy of `tree`, if it is within the limits and all its text can be saved."""
    values = characters = 0

    def copied(value: Any, path: list[str]) -> Any:
        nonlocal values, characters
        values += 1
        characters += sum(len(each) for each in (value, *path[-1:]) if isinstance(each, str))
        if len(path) > MAX_DEPTH:
            raise InputError(f"{origin}: {'.'.join(path):.100} is nested more than {MAX_DEPTH} deep")
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            raise InputError(f"{origin}: {_TOO_MANY}, in {MAX_CHARACTERS:,} characters")
        if isinstance(value, Mapping):
            names = [_whole(str(key), origin) for key in value]
            paths = ([*path, name] if path else name.split(".") for name in names)
            return dict(zip(names, map(copied, value.values(), paths), strict=True))
        if isinstance(value, list | tuple):
            return [copied(item, [*path, str(place)]) for place, item in enumerate(value)]
        if isinstance(value, int) and value.bit_length() > 1024:
            raise InputError(f"{origin}: {'.'.join(path)} is too large a number")
        if not isinstance(value, str):
            return value
        text = _whole(value, f"{origin}: {'.'.join(path)}")
        return Unquoted(text) if isinstance(value, Unquoted) else text

    return copied(tree, [])


def _whole(text: str, where: str) -> str:
    """JSON writes an emoji as two surrogates, which YAML leaves apart."""
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError as error:
        raise InputError(f"{where} has half a character, or bytes that are not UTF-8: {text!a:.100}") from error


def can_be_path(text: str) -> bool:
    """The system would refuse the others with an error that names no key."""
    path = text.encode(errors="replace")
    return b"\0" not in path and len(path) <= 4000 and max(map(len, re.split(rb"[/\\:]", path))) <= 255


def nested(tree: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """A copy of `tree`, in which `optimizer.lr: x` at the top has become `optimizer: {lr: x}`."""
    out = checked(tree, origin)
    for key in [key for key in out if "." in key]:
        *sections, name = key.split(".")
        node = out
        for section in sections:
            node = node.setdefault(section, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict) or name in node:
            raise InputError(f"{origin}: {key} is given twice")
        node[name] = out.pop(key)
    return out
