"""Files of a repository on the Hugging Face hub, all from one commit, and why the hub refused one."""

import contextlib
from pathlib import Path
from typing import Any

from minirl.errors import first_line
from minirl.pins import Pins

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def commit(name: str, revision: str | None, pins: Pins) -> str | None:
    """What `revision` stood for when the run first read the repository. Before that, `revision` itself."""
    return pins.commits.get(f"{name}@{revision or 'main'}", revision)


def fetch(name: str, file: str, revision: str | None, pins: Pins) -> Path | None:
    """A file in the hub's cache, or None if the repository lacks it. The first one found pins the commit."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    options: dict[str, Any] = {"revision": commit(name, revision, pins)}
    if options["revision"] != revision and (known := try_to_load_from_cache(name, file, **options)):
        return Path(known) if isinstance(known, str) else None
    try:
        path = Path(hf_hub_download(name, file, **options))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        # Mirrors answer with a bare 404. Without a network, a pinned repository has what the cache has.
        if _status(error) == 404 or (_status(error) is None and f"{name}@{revision or 'main'}" in pins.commits):
            return None
        raise
    pins.commits[f"{name}@{revision or 'main'}"] = path.parent.name
    return path


def dataset_commit(name: str, pins: Pins) -> str | None:
    """The data set's commit, which is then pinned. If the hub does not say, `datasets` has its cache or the error."""
    from huggingface_hub import dataset_info

    if (key := f"datasets/{name}@main") not in pins.commits:
        with contextlib.suppress(Exception):  # the network's errors have no common base
            pins.commits[key] = str(dataset_info(name, timeout=10).sha)
    return pins.commits.get(key)


def _chain(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_chain(error.__cause__ or error.__context__)]


def _status(error: BaseException) -> int | None:
    codes = (getattr(getattr(each, "response", None), "status_code", None) for each in _chain(error))
    return next((code for code in codes if code), None)


def cause(error: BaseException) -> str:
    """What went wrong and what to do. The libraries report most of the hub's answers as a lack of connection."""
    kinds, status = {type(each).__name__ for each in _chain(error)}, _status(error)
    if "GatedRepoError" in kinds:
        return f"it is gated. Accept its terms on its page on the hub, and {_LOG_IN}"
    if "RevisionNotFoundError" in kinds:
        return "the hub has no such branch, tag or commit of it"
    if "RepositoryNotFoundError" in kinds or status == 401:
        return f"the hub shows no repository of that name. If it is private, {_LOG_IN}"
    if status == 403:
        return f"the hub denied access (403). With an account that may read it, {_LOG_IN}"
    if status == 429:
        return f"the hub is limiting requests (429). Try again later or, for a higher limit, {_LOG_IN}"
    if status is not None:
        return f"the hub answered with status {status}"
    if "LocalEntryNotFoundError" in kinds:
        return "it is not in the cache, and the hub cannot be reached or HF_HUB_OFFLINE is set"
    return first_line(error)
