"""YAML text as a tree whose scalars are still text."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import yaml

from minirl.core.errors import InputError, first_line


class _Loader(yaml.SafeLoader):
    """Leaves every scalar but null as text, and refuses a key that is given twice."""

    yaml_implicit_resolvers: ClassVar[dict] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        names = [key.value for key, _ in node.value]
        for i, (key, _) in enumerate(node.value):
            if key.value in names[:i]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, origin: str) -> Any:
    # Indentation pasted from a web page has no-break spaces, which YAML would read as part of a key.
    text = re.sub(r"(?m)^[ \xa0]*(?:[\w.]+:\xa0)?", lambda match: match[0].replace("\xa0", " "), text)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise InputError(f"{origin}{line}: {problem}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{origin}: {first_line(error)}") from error


def nested(tree: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """A copy of `tree`, in which `optimizer.lr: x` at the top has become `optimizer: {lr: x}`."""

    def copied(value: Any, depth: int) -> Any:
        if depth > 8:
            raise InputError(f"{origin} is nested too deeply, or refers to itself")
        if isinstance(value, Mapping):
            return {str(key): copied(item, depth + 1) for key, item in value.items()}
        return [copied(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value

    out = copied(tree, 0)
    for key in [key for key in out if "." in key]:
        *sections, name = key.split(".")
        node = out
        for section in sections:
            node = node.setdefault(section, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict) or name in node:
            raise InputError(f"{origin}: {key} is given twice")
        node[name] = out.pop(key)
    return out
