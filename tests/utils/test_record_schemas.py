"""Serialized keys are formats: they stay fixed when Python fields are renamed."""

import dataclasses

import pytest

from fivefold.checkpoint.view import METADATA_SCHEMA
from fivefold.models.common.architecture import (
    ARCHITECTURE_SCHEMA,
    LORA_SCHEMA,
    MOE_SCHEMA,
    ROTARY_SCHEMA,
    Architecture,
)
from fivefold.monitor.alerts import ALERT_STATE_SCHEMA
from fivefold.monitor.rollback_policy import ROLLBACK_SCHEMA
from fivefold.monitor.spike_detector import SPIKE_STATE_SCHEMA
from fivefold.optim.loss_scaler import LOSS_SCALE_SCHEMA
from fivefold.utils.record_schema import RecordSchema

RELEASED_KEYS = [
    (SPIKE_STATE_SCHEMA, "losses norms sound trained skips troubled harm harmed reference"),
    (ALERT_STATE_SCHEMA, "opened first_log_z"),
    (LOSS_SCALE_SCHEMA, "value dynamic calm_steps"),
    (ROLLBACK_SCHEMA, "step to first last"),
    (METADATA_SCHEMA, "step updates aliases frozen order param_groups optimizer model_config run deepspeed"),
    (ROTARY_SCHEMA, "frequencies magnitude"),
    (MOE_SCHEMA, "count per_token inner normalise_gates balance_weight layers"),
    (LORA_SCHEMA, "rank alpha dropout targets b_std"),
    (
        ARCHITECTURE_SCHEMA,
        "vocab width layers heads kv_heads head_dim inner activation norm_eps tied init_std windows attention_scales "
        "rotary learned_positions layer_norm head_norm qkv_bias out_bias mlp_bias scale_init_by_depth "
        "embedding_dropout attention_dropout residual_dropout attention_output_dropout span_dropout head causal "
        "post_norm token_types positions_after_padding experts lora padding_id",
    ),
]


@dataclasses.dataclass
class Counter:
    step_count: int
    loss_history: list = dataclasses.field(default_factory=list)


COUNTER_SCHEMA = RecordSchema(Counter, {"step_count": "steps", "loss_history": "losses"})


@pytest.mark.parametrize(("schema", "released_keys"), RELEASED_KEYS)
def test_released_keys_are_still_serialized(schema, released_keys):
    assert set(released_keys.split()) <= set(schema.keys.values())


def test_rollback_list_order_matches_its_keys():
    assert ROLLBACK_SCHEMA.deserialize({"last": 4, "first": 3, "to": 2, "step": 1}) == (1, 2, 3, 4)


def test_resume_check_covers_every_compared_architecture_field():
    fields = dataclasses.fields(Architecture)
    expected_fields = {field.name for field in fields if field.compare}
    expected_fields -= {fields[0].name}  # the module names, which the model family determines
    assert set(ARCHITECTURE_SCHEMA.keys) == expected_fields


def test_schema_with_unlisted_field_is_rejected():
    with pytest.raises(TypeError, match="loss_history"):
        RecordSchema(Counter, {"step_count": "steps"})


def test_serialize_uses_keys_and_copies_values():
    counter = Counter(3, [1.5])
    serialized = COUNTER_SCHEMA.serialize(counter)
    counter.loss_history.append(2.5)
    assert serialized == {"steps": 3, "losses": [1.5]}
    assert COUNTER_SCHEMA.deserialize(serialized) == Counter(3, [1.5])


def test_deserialize_defaults_missing_keys_and_rejects_unknown_keys():
    assert COUNTER_SCHEMA.deserialize({"steps": 3}) == Counter(3)
    with pytest.raises(TypeError, match="step_count"):
        COUNTER_SCHEMA.deserialize({"step_count": 3})
