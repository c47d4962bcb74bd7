"""Keeping credentials out of what is made to be shared: the report, the model card and the trackers."""

import re
from typing import Any

from minirl.config import schema
from minirl.config.settings import Config

HIDDEN = "..."
_SURE_NAME = r"api.?(key|token)|(access|auth|hf).?(key|token)|\A(key|token)\Z|secret|passw|credential|authoriz|bearer"
_LIKELY_NAME = r"(?<![a-z])(key|token|pass|pw|pwd|auth|cookie)(?![a-z])"
_SURE_VALUE = r"://[^/\s]*@|\bBearer \S|\b(sk-|hf_|gh[ps]_)\S{6}"
_LIKELY_VALUE = r"://\S*\?\S*=|\b(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{20}"  # a query, or letters mixed with digits
_REFERENCE = re.compile(r"\$\{oc\.env:\w+\}")


def _goes_to_other_code(path: tuple[str, ...]) -> bool:
    return "args" in path[:-1] or path[0] not in schema.fields(Config)


def is_credential(path: tuple[str, ...], value: Any, *, surely: bool = False) -> bool:
    """Whether a setting may be, or `surely` is, a key to a service, by its name or its looks."""
    if not isinstance(value, str) or not _goes_to_other_code(path):
        return False
    names = path[path.index("args") + 1 :] if "args" in path else path[1:]
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", " ".join(names))
    if re.search(_SURE_NAME, words, re.IGNORECASE) or re.search(_SURE_VALUE, value):
        return True
    return not surely and bool(re.search(_LIKELY_NAME, words, re.IGNORECASE) or re.search(_LIKELY_VALUE, value))


def shareable(tree: dict[str, Any]) -> dict[str, Any]:
    """Return a saved config without its credentials. No text in a reward's `args` is shown, since any may be one."""

    def shown(path: tuple[str, ...], value: Any) -> Any:
        if not isinstance(value, str) or _REFERENCE.fullmatch(value):
            return value
        in_args = path[0] == "rewards" and "args" in path[2:]
        return HIDDEN if in_args or "${oc.env:" in value or is_credential(path, value) else value

    return schema.map_leaves(tree, shown)
