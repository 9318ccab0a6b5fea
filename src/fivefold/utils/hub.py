"""Files from the Hugging Face hub."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from fivefold.utils.errors import UserError


def download_repository(name: str, patterns: Sequence[str], description: str, progress: bool = False) -> Path:
    """Return the local directory with the files that match `patterns`. `description` starts the error message."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with nullcontext() if progress and sys.stderr.isatty() else disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's client raises many types, including its HTTP library's
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{description} '{name}' is not a directory, and the hub did not supply it: {reason}") from None


NAMED_TEMPLATE_DIRECTORY = "additional_chat_templates"
"""transformers keeps every chat template but the default one there. A checkpoint's assets have flat names."""


def get_template_asset_name(template_name: str) -> str:
    return "chat_template.jinja" if template_name == "default" else f"{NAMED_TEMPLATE_DIRECTORY}.{template_name}.jinja"


def get_template_name(asset_name: str) -> str | None:
    """None for an asset that is not a chat template."""
    if asset_name == "chat_template.jinja":
        return "default"
    if asset_name.startswith(f"{NAMED_TEMPLATE_DIRECTORY}.") and asset_name.endswith(".jinja"):
        return asset_name.removeprefix(f"{NAMED_TEMPLATE_DIRECTORY}.").removesuffix(".jinja")
    return None
