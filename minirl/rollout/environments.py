"""The user's tools and environments: loaded, checked, and described as a chat template wants them."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from minirl import plugins
from minirl.config.settings import RolloutSettings
from minirl.data.batch import Example
from minirl.errors import InputError, first_line

KEY = "rollout.environment"
_NOT_TOOLS = "reset", "get_reward", "close"


class Contract(NamedTuple):
    """How an episode acts."""

    schemas: list[dict[str, Any]]  # of all its tools
    methods: list[str]  # those of the tools that are the environment's
    steps: bool  # it has the `step` form
    gives_reward: bool


class Environments:
    def __init__(self, settings: RolloutSettings) -> None:
        self.functions = [plugins.attribute(reference, "rollout.tools") for reference in settings.tools]
        self._schemas = [_schema(function, "rollout.tools") for function in self.functions]
        self._contracts: dict[type, Contract] = {}
        self.factories: Mapping[str | None, Callable[[], Any]] = {}
        if settings.environment is not None:
            found = plugins.attribute(settings.environment, KEY, or_mapping=True)
            self.factories = found if isinstance(found, Mapping) else {None: found}

    def factory(self, example: Example) -> Callable[[], Any] | None:
        """Where there are several, the row's `environment` column names one."""
        if not self.factories or None in self.factories:
            return self.factories.get(None)
        if not isinstance(name := example.columns.get("environment"), str) or name not in self.factories:
            raise InputError(f"{KEY} has {', '.join(map(str, self.factories))}, and a row's `environment` is {name!r}")
        return self.factories[name]

    def reset_arguments(self, environment: Any, example: Example) -> dict[str, Any]:
        row = example.columns | {"prompt": example.source}
        if None not in self.factories:
            del row["environment"]
        return copy.deepcopy(plugins.accepted(environment.reset, row))

    def contract(self, environment: Any) -> Contract:
        """`environment` is None where there are only functions."""
        if (kind := type(environment)) not in self._contracts:
            if environment is not None and not callable(getattr(environment, "reset", None)):
                raise InputError(f"{KEY}: {kind.__name__} has no method `reset`")
            # On the class, since looking at the instance would run its properties.
            public = [name for name, _ in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")]
            steps = "step" in public and _is_step_form(environment.step)
            methods = [] if steps else [name for name in public if name not in _NOT_TOOLS]
            schemas = self._schemas + [_schema(getattr(environment, name), KEY) for name in methods]
            names = [schema["function"]["name"] for schema in schemas]
            if twice := [name for name in names if names.count(name) > 1]:
                raise InputError(f"rollout.tools: two tools are named {twice[0]}")
            self._contracts[kind] = Contract(schemas, methods, steps, steps or hasattr(kind, "get_reward"))
        return self._contracts[kind]

    def tools(self, environment: Any) -> dict[str, Callable[..., Any]]:
        contract = self.contract(environment)
        functions = [*self.functions, *(getattr(environment, name) for name in contract.methods)]
        return {schema["function"]["name"]: tool for schema, tool in zip(contract.schemas, functions, strict=True)}


def _is_step_form(step: Callable[..., Any]) -> bool:
    """A class written for TRL may have a tool that is named `step`."""
    signature = inspect.signature(step)
    returns, parameters = signature.return_annotation, list(signature.parameters.values())
    if not parameters or any(each.default is each.empty and "VAR" not in each.kind.name for each in parameters[1:]):
        return False
    if returns in (signature.empty, Any, "Any"):
        return parameters[0].name == "text" or "Args:" not in (step.__doc__ or "")
    return issubclass(returns, tuple) if type(returns) is type else bool(re.match(r"(\w+\.)?[tT]uple", str(returns)))


def _schema(tool: Callable[..., Any], key: str) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:
        advice = ". A method whose name starts with _ is no tool" * (key == KEY)
        raise InputError(
            f"{key}: a tool needs type hints, and a docstring whose `Args:` describe each argument. "
            f"{getattr(tool, '__name__', tool)}: {first_line(error).rstrip('.')}{advice}"
        ) from error
