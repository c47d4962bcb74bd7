"""The user's tools and environments: loaded, checked, and described as a chat template wants them."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from minirl import console, plugins
from minirl.chat.format import ChatFormat
from minirl.chat.tool_calls import tool_name
from minirl.config.settings import RolloutSettings
from minirl.data.batch import Example
from minirl.errors import InputError, MinirlError, first_line
from minirl.rollout.trajectory import Trajectory

T = TypeVar("T")
KEY = "rollout.environment"
_NOT_TOOLS = "reset", "get_reward", "close"
# What Python raises in code that works only on the main thread, or on the one that made its objects.
_WRONG_THREAD = {
    "ValueError": "signal only works in main thread",
    "RuntimeError": "There is no current event loop in thread",
    "ProgrammingError": "SQLite objects created in a thread can only be used in that same thread",
}


class EnvironmentSpec(NamedTuple):
    """What a class of environment offers."""

    schemas: list[dict[str, Any]]  # of all tools: the run's functions, and then its own methods
    methods: list[str]  # the names of those methods
    has_step: bool  # it answers each turn by `step(text)`
    gives_reward: bool


class Environments:
    """What all of a run's episodes share. With tools alone, an episode's environment is None."""

    def __init__(
        self, settings: RolloutSettings, chat: ChatFormat, max_length: int, *, truncates: bool, rows_choose: bool = True
    ) -> None:
        """If it `truncates`, a prompt that has grown too long loses its oldest turns.

        If `rows_choose`, a row's `tools` column says which tools it offers.
        """
        self._rows_choose = rows_choose
        self.settings = settings
        self.chat = chat
        self.max_length = max_length
        self.truncates = truncates
        self.parallel = settings.parallel_calls
        # These are known once `try_environments` has begun an episode in each.
        self.tool_stop_ids: list[int] = []
        self.first_trajectories: list[Trajectory] = []
        self.gives_reward = False

        self._functions = [plugins.attribute(each, "rollout.tools") for each in settings.tools]
        self._schemas = [_schema(function, "rollout.tools") for function in self._functions]
        self._factories: Mapping[str | None, Callable[[], Any]] = {}
        if settings.environment is not None:
            found = plugins.attribute(settings.environment, KEY, or_mapping=True)
            self._factories = found if isinstance(found, Mapping) else {None: found}
        self._specs: dict[type, EnvironmentSpec] = {}
        self.warn_once = console.WarnOnce()

    @property
    def are_several(self) -> bool:
        """Whether each row names its environment, in the column `environment`."""
        return bool(self._factories) and None not in self._factories

    def factory(self, row: Example) -> Callable[[], Any] | None:
        """Return the function that makes a row's environment, if it has one."""
        if not self.are_several:
            return self._factories.get(None)
        name = row.columns.get("environment")
        if not isinstance(name, str) or name not in self._factories:
            names = ", ".join(map(str, self._factories))
            raise InputError(f"{KEY} has {names}, and a row's `environment` is {name!r}")
        return self._factories[name]

    def reset_arguments(self, environment: Any, row: Example, task_seed: int) -> dict[str, Any]:
        """Return copies of those of the row's columns that the environment's `reset` takes.

        Gymnasium's takes a seed, and all the columns as its options.
        """
        columns = row.columns | {"prompt": row.source}
        if self.are_several:
            del columns["environment"]
        if _is_gymnasium(environment):
            seed = row.columns.get("seed")
            columns.setdefault("options", dict(columns))
            columns["seed"] = task_seed if seed is None else seed
        return plugins.arguments_for(environment.reset, columns)

    def spec(self, environment: Any) -> EnvironmentSpec:
        kind = type(environment)
        if kind not in self._specs:
            self._specs[kind] = self._inspect(environment)
        return self._specs[kind]

    def _inspect(self, environment: Any) -> EnvironmentSpec:
        kind = type(environment)
        if environment is not None and not callable(getattr(environment, "reset", None)):
            raise InputError(f"{KEY}: {kind.__name__} has no method `reset`")
        # The class is inspected, since looking at the instance would run its properties.
        functions = inspect.getmembers(kind, inspect.isfunction)
        public = [name for name, _ in functions if not name.startswith("_")]
        has_step = "step" in public and (_is_gymnasium(environment) or _answers_turns(environment.step))
        methods = [] if has_step else [name for name in public if name not in _NOT_TOOLS]
        schemas = self._schemas + [_schema(getattr(environment, name), KEY) for name in methods]

        names = list(map(tool_name, schemas))
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"rollout.tools: two tools are named {name}")
        return EnvironmentSpec(schemas, methods, has_step, has_step or hasattr(kind, "get_reward"))

    def schemas(self, spec: EnvironmentSpec, row: Example) -> list[dict[str, Any]]:
        """Return the schemas of the tools that a row offers: its own, or else those of all."""
        own = row.columns.get("tools")
        if own is None or not spec.schemas or not self._rows_choose:
            return spec.schemas
        known = list(map(tool_name, spec.schemas))
        for schema in own:
            if tool_name(schema) not in known:
                there_are = ", ".join(map(str, known))
                raise InputError(f"rollout.tools: a row's `tools` has {tool_name(schema)!r}, and there are {there_are}")
        return own

    def tools(self, environment: Any, schemas: list[dict[str, Any]]) -> dict[str | None, Callable[..., Any]]:
        """Return the functions and methods that these schemas describe, by name."""
        spec = self.spec(environment)
        methods = [getattr(environment, name) for name in spec.methods]
        by_name = dict(zip(map(tool_name, spec.schemas), self._functions + methods, strict=True))
        return {name: by_name[name] for name in map(tool_name, schemas)}

    def on_the_right_thread(self, play: Callable[[], T]) -> T:
        """Return `play()`, which starts again if the user's code turns out to need the main thread."""
        try:
            return play()
        except MinirlError as error:
            if not self.parallel or not needs_main_thread(error):
                raise
            console.warn(
                f"{error!s:.300}\nThese episodes are played again with one call at a time on the main thread, and so "
                "are all later ones. rollout.parallel_calls=false does that from the start"
            )
        self.parallel = False
        return play()


def needs_main_thread(error: BaseException | None) -> bool:
    """Return whether this error, or one that led to it, is Python's own complaint of a thread."""
    for _ in range(12):  # a chain of causes can be a ring
        if error is None:
            break
        complaint = _WRONG_THREAD.get(type(error).__name__)
        if complaint and plugins.shown(error, str).startswith(complaint):
            return True
        error = error.__cause__ or error.__context__
    return False


def _is_gymnasium(environment: Any) -> bool:
    return {"seed", "options"} <= inspect.signature(environment.reset).parameters.keys()


def _answers_turns(step: Callable[..., Any]) -> bool:
    """Return whether `step` takes the model's text. In a class for TRL, it may be a tool instead."""
    signature = inspect.signature(step)
    names = list(signature.parameters)
    if not names or plugins.missing_argument(step, names[:1]):
        return False
    returns = signature.return_annotation
    if returns in (signature.empty, Any, "Any"):
        return names[0] == "text" or "Args:" not in (step.__doc__ or "")
    if type(returns) is type:
        return issubclass(returns, tuple)
    return bool(re.match(r"(\w+\.)?[tT]uple", str(returns)))


def _schema(tool: Callable[..., Any], key: str) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:
        advice = ". A method whose name starts with _ is no tool" if key == KEY else ""
        raise InputError(
            f"{key}: a tool needs type hints, and a docstring whose `Args:` describe each argument. "
            f"{getattr(tool, '__name__', tool)}: {first_line(error).rstrip('.')}{advice}"
        ) from error
