"""Keeping credentials out of what is made to be shared: the report, the model card and trackers.

A credential can only be in a setting that goes to other code: inside `args`, or in a recipe's own
section. There it is recognised by its name or by its looks.
"""

import re
from typing import Any

from minirl.config import schema
from minirl.config.schema import KeyPath
from minirl.config.settings import Config

HIDDEN = "..."  # what is shown in a credential's place

_SURE_NAME = re.compile(
    r"api.?(key|token)|(access|auth|hf).?(key|token)|\A(key|token)\Z"
    r"|secret|passw|credential|authoriz|bearer",
    re.IGNORECASE,
)
_LIKELY_NAME = re.compile(r"(?<![a-z])(key|token|pass|pw|pwd|auth|cookie)(?![a-z])", re.IGNORECASE)
# A URL with a login, an authorization header, or a key with a well-known prefix.
_SURE_VALUE = re.compile(r"://[^/\s]*@|\bBearer \S|\b(sk-|hf_|gh[ps]_)\S{6}")
# A URL with a query, or a long word of letters mixed with digits.
_LIKELY_VALUE = re.compile(r"://\S*\?\S*=|\b(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{20}")

_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_BARE_REFERENCE = re.compile(r"\$\{oc\.env:\w+\}")


def is_credential(path: KeyPath, value: Any, *, surely: bool = False) -> bool:
    """Return whether the setting at `path` may be, or `surely` is, a key to a service."""
    if not isinstance(value, str):
        return False
    goes_to_other_code = "args" in path[:-1] or path[0] not in schema.fields(Config)
    if not goes_to_other_code:
        return False

    # The section's name and a reward's name say nothing about the value.
    start = path.index("args") + 1 if "args" in path else 1
    name = _CAMEL_CASE_BOUNDARY.sub(" ", " ".join(path[start:]))
    if _SURE_NAME.search(name) or _SURE_VALUE.search(value):
        return True
    if surely:
        return False
    return bool(_LIKELY_NAME.search(name) or _LIKELY_VALUE.search(value))


def shareable(tree: dict[str, Any]) -> dict[str, Any]:
    """Return a saved config without its credentials.

    No text in a reward's `args` is shown, since any may be one. A bare `${oc.env:NAME}` holds no
    secret, but a default inside it or text around it may.
    """

    def shown(path: KeyPath, value: Any) -> Any:
        if type(value) is int and is_credential(path, str(value), surely=True):  # a password without quotes
            return HIDDEN
        if not isinstance(value, str) or _BARE_REFERENCE.fullmatch(value):
            return value
        in_reward_args = path[0] == "rewards" and "args" in path[2:]
        if in_reward_args or "${oc.env:" in value or is_credential(path, value):
            return HIDDEN
        return value

    return schema.map_leaves(tree, shown)
