"""Upload an export to the Hugging Face hub."""

import re
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from minirl.errors import InputError, MinirlError, first_line

# Files that a loader would take in place of an export's own, or along with them.
_SHADOWING_FILES = re.compile(
    r"adapter_config\.json|adapter_model\.\w+"
    r"|model\.safetensors(\.index\.json)?"
    r"|chat_template\.(jinja|json)|added_tokens\.json|special_tokens_map\.json"
)


def check_name(repository: str) -> None:
    """Refuse a repository's name unless it is OWNER/NAME, before any work is done."""
    try:
        validate_repo_id(repository)
    except HFValidationError as error:
        raise InputError(f"--push must be OWNER/NAME: {first_line(error)}") from error
    if "/" not in repository:
        raise InputError(f"--push must be OWNER/NAME, and {repository} has no owner")


def push(folder: Path, repository: str, *, public: bool) -> str:
    """Upload `folder`, and return the repository's address.

    Without `public`, nothing goes to a repository that others can read. Nothing there is deleted.
    """
    api = HfApi()
    try:
        _create_or_check(api, repository, folder, public)
        message = "Upload the trained model"
        api.upload_folder(repo_id=repository, folder_path=folder, commit_message=message)
    except Exception as error:  # the network's errors have no common base
        command = f"hf upload {repository} {folder}"
        if not public:
            command += " --private"
        raise MinirlError(
            f"cannot push to {repository}: {first_line(error)}. The export is whole in {folder}. "
            f"To upload it, run `hf auth login` if need be, and `{command}`"
        ) from error
    return f"{api.endpoint}/{repository}"


def _create_or_check(api: HfApi, repository: str, folder: Path, public: bool) -> None:
    """Create the repository, or check that the one that exists can take the export."""
    # Ask before creating, since a token may have the right to write and not the right to create.
    try:
        existing = api.model_info(repository)
    except HfHubHTTPError as error:
        if error.response.status_code not in (401, 404):
            raise
        api.create_repo(repository, private=not public)
        return

    if not public and not existing.private:
        raise InputError("it exists and is public, and --public was not given")
    names = sorted({file.rfilename for file in existing.siblings or ()})
    shadowing = [name for name in names if _SHADOWING_FILES.fullmatch(name)]
    stale = [name for name in shadowing if not (folder / name).exists()]
    if stale:
        raise InputError(
            f"it holds {', '.join(stale)} of another model, which would be loaded in place of "
            "this one's files. Nothing was uploaded. Delete those there, or choose another "
            "repository"
        )
