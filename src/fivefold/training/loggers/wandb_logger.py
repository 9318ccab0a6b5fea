"""Weights & Biases logging. Its steps cannot decrease, so each start or rollback opens a new run in one group."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fivefold.checkpoint.storage_path import StoragePath
from fivefold.config import RunConfig
from fivefold.utils.errors import UserError
from fivefold.utils.redaction import redact_text, redact_values


@contextmanager
def open_wandb_run(
    config: RunConfig, step: int, log_directory: Path | None
) -> Iterator[Callable[[int, dict[str, float]], None]]:
    try:
        import wandb
    except ImportError:
        raise UserError("monitor.wandb needs the wandb package: pip install 'fivefold[wandb]'") from None
    group = redact_text(StoragePath.from_url(config.output or "").name)
    has_secret_argument = redact_values(sys.argv) != sys.argv  # wandb's metadata includes the command line
    try:
        run = wandb.init(
            project=config.monitor.wandb,
            group=group,
            name=f"{group} from step {step}" if step else group,
            config=redact_values(config.model_dump(mode="json")),
            dir=log_directory,
            # Its console capture would interfere with the live progress bar.
            settings=wandb.Settings(console="off", x_disable_meta=has_secret_argument),
        )
    except wandb.Error as error:
        raise UserError(f"monitor.wandb: {error}") from None
    with run:
        yield lambda step, values: run.log(values, step=step, commit=True)
