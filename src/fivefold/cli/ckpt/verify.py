"""`fivefold ckpt verify`."""

from fivefold.cli.arguments import CheckpointArgument
from fivefold.cli.ckpt.progress import print_line, print_notes, show_progress

_FORMATS_WITHOUT_CHECKSUMS = ("hf", "peft", "safetensors")


def verify_checkpoints(path: CheckpointArgument) -> None:
    """Check that nothing is missing or damaged. Given a run directory, checks each of its checkpoints."""
    from fivefold.checkpoint import inspection

    with show_progress() as start_progress:
        for checkpoint in inspection.verify_checkpoints(path, start_progress):
            caveat = ""
            if checkpoint.format in _FORMATS_WITHOUT_CHECKSUMS:
                caveat = " (this format has no checksums, so values are not checked)"
            print_line(f"{checkpoint.path} is whole: {len(checkpoint.tensors):,} tensors{caveat}.")
            print_notes(checkpoint.notes)
