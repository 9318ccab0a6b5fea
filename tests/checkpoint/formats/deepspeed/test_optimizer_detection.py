"""`metadata.optimizer` identifies the optimizer that produced the moments of a DeepSpeed checkpoint."""

import pytest
import torch
from checkpoint.formats.deepspeed.deepspeed_helpers import export_deepspeed, make_synthetic_checkpoint

from fivefold.checkpoint import convert, open_checkpoint
from fivefold.utils.errors import UserError

FUSED_LAMB = {"bias_correction": True, "max_grad_norm": 0.0, "max_coeff": 10.0, "min_coeff": 0.01}


def get_defaults(optimizer_class, **options):
    return optimizer_class([torch.zeros(1)], **options).defaults


def make_checkpoint(directory, hyperparameters, stage, optimizer_type=None):
    source = make_synthetic_checkpoint()
    for group in source.metadata.param_groups:
        group.update(hyperparameters)
    config = {"optimizer": {"type": optimizer_type}} if optimizer_type else None
    return export_deepspeed(source, directory, 2, stage, config)


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize(
    ("hyperparameters", "expected"),
    [
        (FUSED_LAMB, "lamb"),
        ({"bias_correction": True}, "adamw"),
        (get_defaults(torch.optim.AdamW), "adamw"),
        (get_defaults(torch.optim.Adam, amsgrad=True), "amsgrad"),
        (get_defaults(torch.optim.NAdam), "nadam"),
        (get_defaults(torch.optim.RAdam), "radam"),
    ],
)
def test_saved_groups_identify_the_optimizer(tmp_path, stage, hyperparameters, expected):
    path = make_checkpoint(tmp_path / "checkpoint", hyperparameters, stage)
    assert open_checkpoint(str(path)).metadata.optimizer == expected


@pytest.mark.parametrize("to", ["deepspeed", "deepspeed-universal", "native"])
def test_converted_lamb_checkpoint_stays_lamb(tmp_path, to):
    path = make_checkpoint(tmp_path / "checkpoint", FUSED_LAMB, 1)
    convert(path, tmp_path / "converted", to)
    assert open_checkpoint(str(tmp_path / "converted")).metadata.optimizer == "lamb"


def test_configured_type_identifies_the_optimizer(tmp_path):
    path = make_checkpoint(tmp_path / "checkpoint", {}, 1, "Lamb")
    assert open_checkpoint(str(path)).metadata.optimizer == "lamb"


def test_incomplete_state_is_not_resharded(tmp_path):
    path = make_checkpoint(tmp_path / "checkpoint", get_defaults(torch.optim.NAdam), 1)
    with pytest.raises(UserError, match="holds the state of nadam"):
        convert(path, tmp_path / "other", "deepspeed-universal")
