"""Parses a DeepSpeed JSON config: the supported, ignored and unsupported keys, and the resolution of "auto"."""

import copy
import difflib
import importlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fivefold.utils.errors import UserError

AUTO = "auto"
TRAIN_BATCH_SIZE_KEY = "train_batch_size"
MICRO_BATCH_SIZE_KEY = "train_micro_batch_size_per_gpu"
ACCUMULATION_STEPS_KEY = "gradient_accumulation_steps"
_ZERO = "zero_optimization"


def _prefix_keys(section: str, keys: str) -> list[str]:
    return [f"{section}.{key}" for key in keys.split()]


_SUPPORTED_KEYS = {
    *(
        f"{TRAIN_BATCH_SIZE_KEY} {MICRO_BATCH_SIZE_KEY} {ACCUMULATION_STEPS_KEY} gradient_clipping "
        "managed_gradient_accumulation dataloader_drop_last"
    ).split(),
    *_prefix_keys("optimizer", "type params"),
    *_prefix_keys("scheduler", "type params"),
    *_prefix_keys("fp16", "enabled auto_cast loss_scale initial_scale_power loss_scale_window min_loss_scale"),
    *_prefix_keys("fp16", "hysteresis consecutive_hysteresis"),
    *_prefix_keys("torch_autocast", "enabled dtype"),
    *_prefix_keys(_ZERO, "stage offload_optimizer.device offload_param.device cpu_offload cpu_offload_param"),
    *_prefix_keys("tensorboard", "enabled output_path job_name"),
    *_prefix_keys("csv_monitor", "enabled output_path job_name"),
    *_prefix_keys("wandb", "enabled project"),
    *("bf16.enabled", "tensor_parallel.autotp_size", "steps_per_print", "zero_allow_untested_optimizer"),
}
_SECTIONS = {key.rpartition(".")[0] for key in _SUPPORTED_KEYS} - {""}
_UNSUPPORTED_FEATURES = {
    "sparse_attention": "sparse attention",
    "compression_training": "compression",
    "quantize_training": "quantised training",
    "weight_quantization": "quantised weights",
    "eigenvalue": "quantised training",
    "progressive_layer_drop": "progressive layer dropping",
    "curriculum_learning": "curriculum learning",
    "data_efficiency": "curriculum learning and token dropping",
    "elasticity": "a batch size that follows the job's size",
    "amp": "Apex AMP (use fp16 or bf16)",
    "expert_parallel": "AutoEP (a run file has parallel.ep)",
    "sequence_parallel_size": "sequence parallelism (a run file has parallel.cp)",
    "gradient_allreduce_op": "summing the ranks' gradients",
    "data_types.buffer_dtype": "casting buffers",
    f"{_ZERO}.zenflow": "ZenFlow's delayed updates",
    **dict.fromkeys(
        _prefix_keys(_ZERO, "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients"),
        "ZeRO++ quantisation",
    ),
}
_NO_OP_VALUES = {"sequence_parallel_size": 1, "gradient_allreduce_op": "mean"}
_INTERNAL_KEYS = """
    activation_checkpointing aio autotuning checkpoint comet comms_logger communication_data_type compile
    data_parallel_size data_types datastates disable_allgather disable_python_gc dump_state flops_profiler
    gradient_predivide_factor graph_harvesting hybrid_engine log_level memory_breakdown nebula pipeline
    prescale_gradients seq_parallel_communication_data_type sparse_gradients timers
    use_data_before_expert_parallelism vocabulary_size wall_clock_breakdown zero_force_ds_cpu_optimizer
""".split()  # noqa: SIM905
_COMPRESSED_OPTIMIZERS = {"onebitadam": "1-bit Adam", "zerooneadam": "0/1 Adam", "onebitlamb": "1-bit LAMB"}
_DTYPES = {"fp16": "fp16", "float16": "fp16", "half": "fp16", "bf16": "bf16", "bfloat16": "bf16"}


class BatchSizes(NamedTuple):
    global_size: int
    micro_size: int
    accumulation_steps: int


class DeepSpeedConfig:
    """Values are accessed by dotted key."""

    def __init__(self, source: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        self.raw_config: dict[str, Any] = (
            copy.deepcopy(dict(source)) if isinstance(source, Mapping) else _read_config_file(Path(source))
        )
        if "bfloat16" in self.raw_config:
            self.raw_config.setdefault("bf16", self.raw_config.pop("bfloat16"))
        if isinstance(self.raw_config.get(_ZERO), bool):
            self.raw_config[_ZERO] = {"stage": int(self.raw_config[_ZERO])}
        for key in (*sorted(_SECTIONS), "optimizer.params", "scheduler.params"):
            if not isinstance(self.get(key, {}), dict):
                raise UserError(f"in the DeepSpeed config, {key} must be an object, not {self.get(key)!r}")
        self._reject_unsupported_features()
        self.notes = list(self._check_unused_keys())

    def get(self, key: str, default: Any = None) -> Any:
        value: Any = self.raw_config
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return default if value is None else value

    def is_auto(self, key: str) -> bool:
        return str(self.get(key)).lower() == AUTO

    def fill_auto_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Set each key of `values` that is "auto" in the config, and return the entries that were set."""
        resolved_values = {key: value for key, value in values.items() if self.is_auto(key)}
        for key, value in resolved_values.items():
            section, _, name = key.rpartition(".")
            parent = self.get(section) if section else self.raw_config
            parent[name] = value
        return resolved_values

    def get_number(self, key: str, default: Any = None, minimum: float = 0, is_integer: bool = False) -> Any:
        """Return `default` if the key is missing or "auto"."""
        if self.get(key) is None or self.is_auto(key):
            return default
        value = self.get(key)
        is_in_range = isinstance(value, int | float) and not isinstance(value, bool) and minimum <= value < math.inf
        if not is_in_range or (is_integer and value != int(value)):
            noun = "whole number" if is_integer else "number"
            raise UserError(f"in the DeepSpeed config, {key} must be a {noun} of at least {minimum}, not {value!r}")
        return int(value) if is_integer else value

    def get_bool(self, key: str, default: bool = False) -> bool:
        value = {"true": True, "1": True, "false": False, "0": False}.get(str(self.get(key, default)).lower())
        if value is None and not self.is_auto(key):
            raise UserError(f"in the DeepSpeed config, {key} must be true or false, not {self.get(key)!r}")
        return default if value is None else value

    def _reject_unsupported_features(self) -> None:
        for key, feature in _UNSUPPORTED_FEATURES.items():
            value = self.get(key)
            is_disabled = value.get("enabled", bool(value)) is False if isinstance(value, dict) else not value
            if not is_disabled and value != _NO_OP_VALUES.get(key):
                raise UserError(f"the DeepSpeed config asks for {feature} ({key}), which fivefold does not have")
        if feature := _COMPRESSED_OPTIMIZERS.get(self.optimizer_type or "", ""):
            raise UserError(
                f"the DeepSpeed config asks for {feature} (optimizer.type {self.get('optimizer.type')}), which "
                "fivefold does not have. The same optimizer without compression is Adam or Lamb"
            )

    def _check_unused_keys(self) -> Iterator[str]:
        """Yield a note for each group of ignored keys. Raise UserError for a likely misspelling of a supported key."""
        leaf_keys = _iterate_leaf_keys(self.raw_config)
        unused_keys = [key for key in leaf_keys if key not in _SUPPORTED_KEYS and key not in _UNSUPPORTED_FEATURES]
        known_roots = {*_INTERNAL_KEYS, *_UNSUPPORTED_FEATURES, *_SECTIONS}
        unknown_keys = [key for key in unused_keys if key.partition(".")[0] not in known_roots]
        for key in unused_keys:  # a misspelled key would silently change the result
            section, _, name = key.rpartition(".")
            sibling_keys = [supported for supported in _SUPPORTED_KEYS if supported.rpartition(".")[0] == section]
            if not section:
                sibling_keys += _SECTIONS
            sibling_names = [sibling_key.rpartition(".")[2] for sibling_key in sibling_keys]
            matches = difflib.get_close_matches(name.lower(), sibling_names, n=1, cutoff=0.88)
            if matches and (section or key in unknown_keys) and key != f"{_ZERO}.cpu_offload_params":
                raise UserError(
                    f"the DeepSpeed config has the unknown key '{key}'; the nearest known one is '{matches[0]}'"
                )
        if internal_keys := [key for key in unused_keys if key not in unknown_keys]:
            yield f"These keys tune DeepSpeed's internals, and are not needed: {', '.join(internal_keys)}."
        if reported_keys := [key for key in unknown_keys if not key.startswith("_")]:
            yield f"These keys are not DeepSpeed's, and are ignored: {', '.join(reported_keys)}."
        if "nvme" in (self.get(f"{_ZERO}.offload_{target}.device") for target in ("optimizer", "param")):
            yield "What DeepSpeed would offload to NVMe is kept in host memory."

    @property
    def optimizer_type(self) -> str | None:
        """`optimizer.type` in lower case, or None."""
        type_name = self.get("optimizer.type")
        if self.get("optimizer") and not (type_name and isinstance(type_name, str)):
            raise UserError("in the DeepSpeed config, optimizer has no type")
        return type_name.lower() if type_name else None

    @property
    def zero_stage(self) -> int:
        if (stage := self.get_number(f"{_ZERO}.stage", 0, is_integer=True)) > 3:
            raise UserError(f"in the DeepSpeed config, {_ZERO}.stage must be 0, 1, 2 or 3, not {stage}")
        return int(stage)

    @property
    def offload(self) -> str:
        def is_offloaded(target: str, legacy_key: str) -> bool:
            device = self.get(f"{_ZERO}.offload_{target}.device", "none")
            if device not in ("none", "cpu", "nvme"):
                raise UserError(
                    f"in the DeepSpeed config, offload_{target}.device must be none, cpu or nvme: {device!r}"
                )
            return device != "none" or self.get_bool(f"{_ZERO}.{legacy_key}")

        if is_offloaded("param", "cpu_offload_param") and self.zero_stage == 3:
            return "parameters"
        return "optimizer" if is_offloaded("optimizer", "cpu_offload") and self.zero_stage else "none"

    @property
    def uses_autocast(self) -> bool:
        return self.get_bool("torch_autocast.enabled")

    def resolve_precision(self, auto: str) -> str:
        """`auto` is the precision to return if `fp16.enabled` or `bf16.enabled` is "auto"."""
        enabled_precisions = [name for name in ("fp16", "bf16") if self.get_bool(f"{name}.enabled")]
        if len(enabled_precisions) > 1:
            raise UserError("the DeepSpeed config enables both fp16 and bf16")
        if not enabled_precisions and self.uses_autocast:
            name = str(self.get("torch_autocast.dtype", "bf16")).removeprefix("torch.")
            if name not in _DTYPES:
                raise UserError(
                    f"in the DeepSpeed config, torch_autocast.dtype must be float16 or bfloat16, not {name}"
                )
            return _DTYPES[name]
        key = f"{'bf16' if auto == AUTO else auto}.enabled"
        is_auto_disabled = self.get(key) is not None and not self.is_auto(key)
        has_auto_flag = self.is_auto("fp16.enabled") or self.is_auto("bf16.enabled")
        if enabled_precisions:
            return enabled_precisions[0]
        return auto if has_auto_flag and not is_auto_disabled else "fp32"

    @property
    def tensor_parallel_size(self) -> int:
        """0 if it is not set."""
        return int(self.get_number("tensor_parallel.autotp_size", 0, is_integer=True))

    @property
    def has_decoupled_weight_decay(self) -> bool:
        """Whether the optimizer applies `weight_decay` as AdamW does, and not as an L2 penalty."""
        if self.optimizer_type == "adam":
            return self.get_bool("optimizer.params.adam_w_mode", True)
        return self.optimizer_type != "sgd"

    def translate_shared_settings(self, auto_precision: str, auto_clip_norm: float | None) -> dict[str, Any]:
        """Return the run file keys that `train --deepspeed` and `fivefold.deepspeed.initialize` both take from here."""
        wandb_settings = {"wandb": self.get("wandb.project", "deepspeed")} if self.get_bool("wandb.enabled") else {}
        return {
            "precision": self.resolve_precision(auto_precision),
            "parallel": {"zero": self.zero_stage, "offload": self.offload},
            "optimizer": {"clip_norm": self.get_number("gradient_clipping", auto_clip_norm)},
            "monitor": wandb_settings,
        }

    def get_batch_sizes(self) -> list[int | None]:
        return [
            self.get_number(key, minimum=1, is_integer=True)
            for key in (TRAIN_BATCH_SIZE_KEY, MICRO_BATCH_SIZE_KEY, ACCUMULATION_STEPS_KEY)
        ]

    def resolve_batch_sizes(self, dp_size: int) -> BatchSizes:
        """Any two of the three sizes determine the third. If only one is set, there is no gradient accumulation."""
        global_size, micro_size, accumulation_steps = self.get_batch_sizes()
        if global_size is None and micro_size is None:
            raise UserError(f"the DeepSpeed config needs {TRAIN_BATCH_SIZE_KEY} or {MICRO_BATCH_SIZE_KEY}")
        if not accumulation_steps:
            accumulation_steps = max(1, global_size // (micro_size * dp_size)) if global_size and micro_size else 1
        if not micro_size:
            micro_size = max(1, (global_size or 0) // (accumulation_steps * dp_size))
        expected_global_size = micro_size * accumulation_steps * dp_size
        if global_size not in (None, expected_global_size):
            raise UserError(
                f"in the DeepSpeed config, {TRAIN_BATCH_SIZE_KEY} ({global_size}) must be "
                f"{MICRO_BATCH_SIZE_KEY} ({micro_size}) x {ACCUMULATION_STEPS_KEY} "
                f"({accumulation_steps}) x the data-parallel ranks ({dp_size})"
            )
        return BatchSizes(expected_global_size, micro_size, accumulation_steps)


def _iterate_leaf_keys(tree: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key in _SECTIONS and isinstance(value, dict):
            yield from _iterate_leaf_keys(value, f"{key}.")
        else:
            yield key


def _read_config_file(path: Path) -> dict[str, Any]:
    def build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if duplicate_key := next((key for key in keys if keys.count(key) > 1), None):
            raise UserError(f"{path}: the key '{duplicate_key}' appears twice")
        return dict(pairs)

    try:
        data = path.expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))
        try:
            tree = json.loads(text, object_pairs_hook=build_unique_dict)
        except ValueError:
            # As DeepSpeed does, for comments and trailing commas.
            tree = importlib.import_module("hjson").loads(text, object_pairs_hook=build_unique_dict)
    except OSError as error:
        raise UserError(f"cannot read the DeepSpeed config {path}: {error.strerror}") from None
    except (ValueError, IndexError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(
            f"{path} is not a DeepSpeed config: it must hold an object, with keys such as {TRAIN_BATCH_SIZE_KEY}"
        )
    return tree
