"""YAML text as a tree whose scalars are still text, and the limits on a config's size.

YAML's own guesses would turn `no` into false, `007` into 7 and `12:30` into 750. So a scalar stays
the text that was typed, until validation knows its key's type.
"""

import re
from collections.abc import Mapping
from typing import Any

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
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"

# A line's indentation, and the no-break space after its key if there is one.
_LINE_START = re.compile(r"^[ \xa0]*(?:[\w.]+:\xa0)?", re.MULTILINE)
_MAY_BE_NUMBER_OR_BOOLEAN = re.compile(r"[-+.\d][\w+.:-]{0,100}|[a-zA-Z]{2,5}")


class Unquoted(str):
    """A scalar that was written without quotes, and so may mean a number or a boolean."""


# Reading YAML


def parse_yaml(text: str, origin: str) -> Any:
    """Return the tree in `text`. `origin` says in messages where the text is from."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{origin} {TOO_LONG}")
    # Text pasted from a web page has no-break spaces, which YAML would read as part of a key.
    text = _LINE_START.sub(lambda match: match[0].replace("\xa0", " "), text)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        has_tab = "'\\t'" in str(error.problem)
        problem = "indent with spaces, not tabs" if has_tab else error.problem
        raise InputError(f"{origin}{line}: {problem}") from error
    except RecursionError as error:
        raise InputError(f"{origin} {_TOO_DEEP}") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        # The scanner raises the last two for an escape such as \U00110000.
        raise InputError(f"{origin}: {first_line(error)}") from error


def _null_and_merge_resolvers() -> dict[Any, list[Any]]:
    """Return PyYAML's rules for guessing a scalar's type, cut down to those for null and `<<`."""
    tags = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
    kept = {}
    for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items():
        kept[first_character] = [(tag, pattern) for tag, pattern in resolvers if tag in tags]
    return kept


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """A loader that leaves every scalar but null as text, and refuses a key that is given twice."""

    yaml_implicit_resolvers = _null_and_merge_resolvers()

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._count = 0  # of the keys and values so far
        self._sizes: dict[Any, int] = {}  # how many of them each finished node holds

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count the values on the way, since a few aliases of aliases can stand for billions."""
        count_before = self._count
        event: Any = self.peek_event()
        mark = event.start_mark
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            if node not in self._sizes:
                raise _problem(f"*{event.anchor} is inside itself", mark)
            self._count += self._sizes[node]
        else:
            self._count += 1
            self._sizes[node] = self._count - count_before
        if self._count > MAX_VALUES:
            raise _problem(_TOO_MANY, mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a repeated key, of which PyYAML would silently keep the last."""
        node = super().compose_mapping_node(anchor)
        names = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _problem("a key must be plain text", key.start_mark)
            if key.value in names:
                raise _problem(f"{key.value:.100} is given twice", key.start_mark)
            names.add(key.value)
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        """Mark a scalar that has neither quotes nor a tag."""
        event: Any = self.peek_event()
        node = super().compose_scalar_node(anchor)
        if event.style is None and event.tag is None:
            node.value = Unquoted(node.value)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """Give the line of a value that does not fit its tag, as in `!!int abc`."""
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
            tag = node.tag.rpartition(":")[2]
            raise _problem(f"{node.value!r:.100} is no !!{tag}", node.start_mark) from error


def scalar(text: str) -> Any:
    """Return the number or boolean that OmegaConf reads unquoted `text` as, or else the text."""
    if not _MAY_BE_NUMBER_OR_BOOLEAN.fullmatch(text):
        return str(text)
    try:
        value = OmegaConf.from_dotlist([f"value={text}"]).value
    except (ValueError, yaml.YAMLError, OmegaConfBaseException):
        return str(text)
    return value if isinstance(value, int | float) else str(text)


# Writing YAML


def dump_yaml(tree: Any) -> str:
    """Return YAML in which text that could be read as a number or a boolean has quotes."""
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """A dumper that also quotes `1e3`, which is text to PyYAML and a number to OmegaConf."""

    def represent_str(self, text: str) -> yaml.ScalarNode:
        style = None if scalar(text) == text else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_str)


# Checking a tree, which may also come from Python


def nested(tree: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Return a checked copy of `tree`, in which a key `a.b: x` at the top is `a: {b: x}`."""
    result = checked(tree, origin)
    dotted_keys = [key for key in result if "." in key]
    for key in dotted_keys:
        *sections, name = key.split(".")
        node = result
        for section in sections:
            node = node.setdefault(section, {})
            if not isinstance(node, dict):
                break
        if not isinstance(node, dict) or name in node:
            raise InputError(f"{origin}: {key} is given twice")
        node[name] = result.pop(key)
    return result


def checked(tree: Any, origin: str) -> Any:
    """Return a copy of `tree`, if it is within the limits and all its text can be saved."""
    values = 0
    characters = 0

    def copied(value: Any, path: list[str]) -> Any:
        nonlocal values, characters
        key = ".".join(path)
        values += 1
        if path:
            characters += len(path[-1])
        if isinstance(value, str):
            characters += len(value)
        if len(path) > MAX_DEPTH:
            raise InputError(f"{origin}: {key:.100} {_TOO_DEEP}")
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            raise InputError(f"{origin}: {_TOO_MANY}, in {MAX_CHARACTERS:,} characters")

        if isinstance(value, Mapping):
            names = [_joined_surrogates(str(name), origin) for name in value]
            section = {}
            for name, item in zip(names, value.values(), strict=True):
                # At the top, a dotted key is as deep as it has parts.
                item_path = [*path, name] if path else name.split(".")
                section[name] = copied(item, item_path)
            return section
        if isinstance(value, list | tuple):
            return [copied(item, [*path, str(index)]) for index, item in enumerate(value)]
        if isinstance(value, str):
            text = _joined_surrogates(value, f"{origin}: {key}")
            return Unquoted(text) if isinstance(value, Unquoted) else text
        if isinstance(value, int) and value.bit_length() > 1024:
            raise InputError(f"{origin}: {key} is too large a number")
        return value

    return copied(tree, [])


def _joined_surrogates(text: str, where: str) -> str:
    """Return `text` with each pair of surrogates as one character, and refuse a lone surrogate.

    JSON writes an emoji as such a pair, which YAML leaves apart.
    """
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError as error:
        problem = "has half a character, or bytes that are not UTF-8"
        raise InputError(f"{where} {problem}: {text!a:.100}") from error


def can_be_path(text: str) -> bool:
    """Return whether the system takes `text` as a path. Its own refusal would name no key."""
    path = text.encode(errors="replace")
    longest_part = max(map(len, re.split(rb"[/\\:]", path)))
    return b"\0" not in path and len(path) <= 4000 and longest_part <= 255
