"""Uploading an export to the hub."""

import re
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from minirl.errors import InputError, MinirlError, first_line

# Files that a loader would take over, or along with, those of an export.
_READ_FIRST = re.compile(
    r"adapter_config\.json|adapter_model\.\w+|model\.safetensors(\.index\.json)?|chat_template\.(jinja|json)"
    r"|added_tokens\.json|special_tokens_map\.json"
)


def check_name(repository: str) -> None:
    try:
        validate_repo_id(repository)
    except HFValidationError as error:
        raise InputError(f"--push must be OWNER/NAME: {first_line(error)}") from error
    if "/" not in repository:
        raise InputError(f"--push must be OWNER/NAME, and {repository} has no owner")


def push(folder: Path, repository: str, *, public: bool) -> str:
    """Returns the repository's address. Without `public`, nothing goes to one that others can read.

    Nothing in the repository is deleted.
    """
    api = HfApi()
    try:
        try:
            existing = api.model_info(repository)
        except HfHubHTTPError as error:  # asked first, since a token may write to a repository and not create one
            if error.response.status_code not in (401, 404):
                raise
            api.create_repo(repository, private=not public)
        else:
            if not public and not existing.private:
                raise InputError("it exists and is public, and --public was not given")
            held = {file.rfilename for file in existing.siblings or ()}
            if stale := sorted(name for name in held if _READ_FIRST.fullmatch(name) and not (folder / name).exists()):
                raise InputError(
                    f"it holds {', '.join(stale)} of another model, which would be loaded in place of this one's "
                    "files. Nothing was uploaded. Delete those there, or choose another repository"
                )
        api.upload_folder(repo_id=repository, folder_path=folder, commit_message="Upload the trained model")
    except Exception as error:  # the network's errors have no common base
        raise MinirlError(
            f"cannot push to {repository}: {first_line(error)}. The export is whole in {folder}. To upload it, run "
            f"`hf auth login` if need be, and `hf upload {repository} {folder}{' --private' * (not public)}`"
        ) from error
    return f"{api.endpoint}/{repository}"
