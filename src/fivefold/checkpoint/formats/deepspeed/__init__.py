"""DeepSpeed's checkpoints, native and universal, read and written without DeepSpeed or torch."""

from fivefold.checkpoint.formats.deepspeed.file_names import find_tag_directory, is_deepspeed_checkpoint
from fivefold.checkpoint.formats.deepspeed.reader import open_deepspeed
from fivefold.checkpoint.formats.deepspeed.target_groups import GROUPS_HELP
from fivefold.checkpoint.formats.deepspeed.universal_writer import write_universal
from fivefold.checkpoint.formats.deepspeed.zero_writer import write_deepspeed

__all__ = [
    "GROUPS_HELP",
    "find_tag_directory",
    "is_deepspeed_checkpoint",
    "open_deepspeed",
    "write_deepspeed",
    "write_universal",
]
