"""Uploading an export to the hub."""

from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from minirl.core.errors import InputError, MinirlError, first_line


def check_name(repository: str) -> None:
    try:
        validate_repo_id(repository)
    except HFValidationError as error:
        raise InputError(f"--push must be OWNER/NAME: {first_line(error)}") from error
    if "/" not in repository:
        raise InputError(f"--push must be OWNER/NAME, and {repository} has no owner")


def push(folder: Path, repository: str, *, public: bool) -> str:
    """Returns the repository's address. Without `public`, nothing goes to one that others can read."""
    api = HfApi()
    try:
        try:
            api.create_repo(repository, private=not public)
        except HfHubHTTPError as error:
            if error.response.status_code != 409:
                raise
            if not public and not api.model_info(repository).private:
                raise InputError("it exists and is public, and --public was not given") from error
        api.upload_folder(repo_id=repository, folder_path=folder, commit_message="Upload the trained model")
    except Exception as error:  # the network's errors have no common base
        raise MinirlError(
            f"cannot push to {repository}: {first_line(error)}. The export is whole in {folder}. To upload it, run "
            f"`hf auth login` if need be, and `hf upload {repository} {folder}{' --private' * (not public)}`"
        ) from error
    return f"{api.endpoint}/{repository}"
