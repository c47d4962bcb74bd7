"""Files of a repository on the Hugging Face hub, all from one commit, and why the hub refused one.

A branch can move while a run lasts. So the commit that it stood for at the first read is noted in
`pins.commits`, and later reads and resumes use that. `huggingface_hub` is imported only when it is
needed, since that takes a while.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from minirl.errors import first_line
from minirl.pins import Pins

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def commit(name: str, revision: str | None, pins: Pins) -> str | None:
    """Return the commit that `revision` is pinned to, or else `revision` itself."""
    return pins.commits.get(_pin_key(name, revision), revision)


def fetch(name: str, file: str, revision: str | None, pins: Pins) -> Path | None:
    """Return the path of a file in the hub's cache, or None if the repository lacks the file.

    The first file that is found pins the commit.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    key = _pin_key(name, revision)
    pinned = commit(name, revision, pins)
    if pinned != revision:
        # A commit never changes, so the cache can answer: with a path, or that there is no file.
        cached = try_to_load_from_cache(name, file, revision=pinned)
        if cached:
            return Path(cached) if isinstance(cached, str) else None

    try:
        path = Path(hf_hub_download(name, file, revision=pinned))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        status = _http_status(error)
        if status == 404:  # mirrors answer so, without the hub's own error code
            return None
        if status is None and key in pins.commits:  # offline, it has what the cache has
            return None
        raise
    pins.commits[key] = path.parent.name  # the cache names a snapshot's folder after its commit
    return path


def dataset_commit(name: str, pins: Pins) -> str | None:
    """Return a data set's commit, and pin it.

    It is None if the hub does not say. `datasets` then uses its cache, or reports the error.
    """
    from huggingface_hub import dataset_info

    key = _pin_key(f"datasets/{name}", None)
    if key not in pins.commits:
        with contextlib.suppress(Exception):  # the network's errors have no common base
            pins.commits[key] = str(dataset_info(name, timeout=10).sha)
    return pins.commits.get(key)


def cause(error: BaseException) -> str:
    """Return what went wrong on the hub, and what to do about it.

    The libraries report most of the hub's answers as a lack of connection, so the real answer is
    looked for among the errors that led to this one.
    """
    kinds = {type(each).__name__ for each in _error_chain(error)}
    status = _http_status(error)
    if "GatedRepoError" in kinds:
        return f"it is gated. Accept its terms on its page on the hub, and {_LOG_IN}"
    if "RevisionNotFoundError" in kinds:
        return "the hub has no such branch, tag or commit of it"
    if "RepositoryNotFoundError" in kinds or status == 401:
        return f"the hub shows no repository of that name. If it is private, {_LOG_IN}"
    if status == 403:
        return f"the hub denied access (403). With an account that may read it, {_LOG_IN}"
    if status == 429:
        advice = f"Try again later or, for a higher limit, {_LOG_IN}"
        return f"the hub is limiting requests (429). {advice}"
    if status is not None:
        return f"the hub answered with status {status}"
    if "LocalEntryNotFoundError" in kinds:
        return "it is not in the cache, and the hub cannot be reached or HF_HUB_OFFLINE is set"
    return first_line(error)


def _pin_key(name: str, revision: str | None) -> str:
    return f"{name}@{revision or 'main'}"


def _error_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, the error that led to it, and so on. Each comes once, even from a cycle."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _http_status(error: BaseException) -> int | None:
    """Return the status of the HTTP response behind `error`, or None if there was no response."""
    for each in _error_chain(error):
        response = getattr(each, "response", None)
        if status := getattr(response, "status_code", None):
            return status
    return None
