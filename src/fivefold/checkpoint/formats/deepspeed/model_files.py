"""Loads the files of a tag directory, and parses its model files: counters, buffers, tied and compute-dtype weights."""

from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

from fivefold.checkpoint.formats.deepspeed import file_names
from fivefold.checkpoint.formats.deepspeed.flat_layout import FlatGroup, ShapesByName, get_config_section
from fivefold.checkpoint.formats.deepspeed.lazy_tensor import (
    FP32,
    ModelParallelPartition,
    join_partitions,
    make_lazy_tensor,
    matches_after_rounding,
)
from fivefold.checkpoint.formats.torch_reader import FileTensor, TorchFile
from fivefold.checkpoint.storage_path import CorruptCheckpointError
from fivefold.utils.errors import UserError


class LoadedFile(NamedTuple):
    file: TorchFile
    data: Any


class CheckpointFiles:
    """The files of one tag directory. `files` records each opened file, for later checksum verification."""

    def __init__(self, tag: file_names.TagDirectory) -> None:
        self.tag = tag
        self.files: dict[str, TorchFile] = {}
        self.steps_by_file: dict[str, int] = {}
        """`global_steps` of each model file read."""
        self.is_stage3 = any(
            name.startswith("zero_") and file_names.MODEL_FILE_PATTERN.fullmatch(name) for name in tag.filenames
        )
        """Stage 3 has a model file for every rank."""
        self.first_model_file = self.load_model_file(0)
        with self.first_model_file.file.wrap_parse_errors():
            state = self.first_model_file.data
            self.dp_size = int(state["dp_world_size"])
            self.mp_size = int(state["mp_world_size"])
            self.config = get_config_section(state, "ds_config")
            self.is_universal = "zero" in tag.filenames or "fivefold_source" in state
            self.is_pipeline = state["module"] is None
            if min(self.dp_size, self.mp_size) < 1:
                raise ValueError(
                    f"a world size is not positive: dp_world_size={self.dp_size}, mp_world_size={self.mp_size}"
                )

    def load_file(self, name: str) -> LoadedFile:
        file = TorchFile(self.tag.path / name)
        self.files[name] = file
        return LoadedFile(file, file.unpickle())

    def load_model_file(self, mp_rank: int, rank: int = 0) -> LoadedFile:
        loaded = self.load_file(file_names.get_model_filename(mp_rank, rank if self.is_stage3 else None))
        with loaded.file.wrap_parse_errors():
            self.steps_by_file[loaded.file.path] = int(loaded.data["global_steps"])
        return loaded

    @cached_property
    def pipeline_layers(self) -> dict[str, FileTensor]:
        """A pipeline's layer files, merged into one state dict."""
        layer_files = []
        for filename in self.tag.filenames:
            if match := file_names.LAYER_FILE_PATTERN.fullmatch(filename):
                layer_files.append((int(match[1]), filename))
        module: dict[str, FileTensor] = {}
        for layer_index, filename in sorted(layer_files):
            file, state = self.load_file(filename)
            with file.wrap_parse_errors():
                module |= {f"{layer_index}.{key}": value for key, value in state.items()}
        return module


def check_same_step(steps_by_file: dict[str, Any], counter_name: str) -> None:
    """DeepSpeed overwrites shards in place, so an interrupted save over an older one leaves files of two steps."""
    step_counts = Counter(steps_by_file.values()).most_common()
    if len(step_counts) <= 1:
        return
    expected_step = step_counts[0][0]
    reference_path = next(path for path, step in steps_by_file.items() if step == expected_step)
    mismatches = [f"{path} has {step}" for path, step in steps_by_file.items() if step != expected_step]
    suffix = f", and {len(mismatches) - 8} more differ." if len(mismatches) > 8 else "."
    raise CorruptCheckpointError(
        f"The shards are from different steps: {counter_name} is {expected_step} in {reference_path}, "
        f"but {', '.join(mismatches[:8])}{suffix}"
    )


class ModelState:
    """The model file of one model-parallel rank, with the layer and expert files that belong to it."""

    def __init__(self, checkpoint_files: CheckpointFiles, mp_rank: int) -> None:
        self.checkpoint_files = checkpoint_files
        self.mp_rank = mp_rank
        self.file, self.state = (
            checkpoint_files.load_model_file(mp_rank) if mp_rank else checkpoint_files.first_model_file
        )
        with self.file.wrap_parse_errors():
            entries = (
                checkpoint_files.pipeline_layers
                if checkpoint_files.is_pipeline
                else self._insert_experts(self.state["module"])
            )
            self.module: dict[str, FileTensor] = {
                key: tensor for key, tensor in entries.items() if isinstance(tensor, FileTensor)
            }
            self.skipped_keys = [key for key in entries if key not in self.module]
            self.buffer_names = set(self.state.get("buffer_names") or ())
            self.flat_shapes: list[ShapesByName] = [
                {name: tuple(map(int, shape)) for name, shape in shapes.items()}
                for shapes in self.state.get("param_shapes") or ()
            ]
            self.aliases = self._find_aliases()
            self.frozen_fragments = self._load_frozen_fragments()

    def complete_partition(self, partition: ModelParallelPartition) -> None:
        """Adds the state that the optimizer files lack: buffers, aliases, frozen weights and the parameter order."""
        frozen_shapes = self.state.get("frozen_param_shapes") or {}
        partition.aliases = self.aliases
        for name, tensor in self.module.items():
            if name in self.buffer_names:
                partition.tensors[f"buffer/{name}"] = make_lazy_tensor(tensor)
                continue
            if name in self.aliases:
                continue
            if f"param/{name}" not in partition.tensors:
                if self.checkpoint_files.is_stage3 and name not in self.frozen_fragments and not tensor.size:
                    partition.notes.append(f"The frozen weight {name} was not saved.")
                    continue
                if name in self.frozen_fragments:
                    group = FlatGroup({name: tuple(frozen_shapes[name])}, self.checkpoint_files.dp_size, stage=3)
                    partition.tensors[f"param/{name}"] = join_partitions(group, name, self.frozen_fragments[name])
                else:
                    partition.tensors[f"param/{name}"] = make_lazy_tensor(tensor, FP32)
                partition.frozen_names.append(name)
            partition.parameter_order.append(name)
        partition.notes += [f"The model's entry {key} is left behind: it is not a tensor." for key in self.skipped_keys]

    def find_tied_layers(self, partition: ModelParallelPartition) -> dict[str, str]:
        """Maps each tied weight's name in the pipeline's layer files to its `tied_modules` name in the optimizer."""
        tied_names = [key.removeprefix("param/") for key in partition.tensors if key.startswith("param/tied_modules.")]
        tied_layers = {}
        for name in partition.frozen_names:
            suffix = "." + name.partition(".")[2]
            for tied_name in tied_names:
                master = partition.tensors[f"param/{tied_name}"]
                if not tied_name.endswith(suffix) or master.shape != self.module[name].shape:
                    continue
                if matches_after_rounding(master.read_sample(), make_lazy_tensor(self.module[name]).read_sample()):
                    tied_layers[name] = tied_name
        return tied_layers

    def _insert_experts(self, module: dict[str, Any]) -> dict[str, Any]:
        """Returns `module` with each MoE layer's experts inserted after the layer's gate, as in the model."""
        expert_counts = self.state.get("num_experts")
        if self.state.get("ds_autoep_layers"):
            raise UserError(f"{self.file.path} was written with AutoEP, which is not supported.")
        if not expert_counts or self.checkpoint_files.is_universal:
            return module
        entries = list(module.items())
        for layer, expert_count in enumerate(expert_counts):
            experts = {}
            for expert in range(expert_count):
                filename = file_names.get_expert_filename(layer, expert, self.mp_rank)
                file, state = self.checkpoint_files.load_file(filename)
                with file.wrap_parse_errors():
                    experts.update(state.items())
            matches = map(file_names.EXPERT_NAME_PATTERN.fullmatch, experts)
            prefix = next((match[1] for match in matches if match), "")
            gate_indices = [index for index, (key, _) in enumerate(entries) if key.startswith(prefix)]
            insert_index = gate_indices[-1] + 1 if gate_indices else len(entries)
            entries[insert_index:insert_index] = experts.items()
        return dict(entries)

    def _find_aliases(self) -> dict[str, str]:
        aliases = {str(alias): str(name) for alias, name in (self.state.get("shared_params") or {}).items()}
        # Stage 0 has no `shared_params`, but torch.save stores tied weights as identical views of one storage.
        names_by_view: dict[Any, str] = {}
        for name, tensor in self.module.items():
            if tensor.size and name not in self.buffer_names and name not in aliases:
                canonical_name = names_by_view.setdefault(
                    (tensor.record, tensor.offset, tensor.shape, tensor.strides), name
                )
                if canonical_name != name:
                    aliases[name] = canonical_name
        return aliases

    def _load_frozen_fragments(self) -> dict[str, list[FileTensor]]:
        """Each frozen weight's shard on every stage 3 rank. Opens all model files, so it detects a missing one."""
        if not self.checkpoint_files.is_stage3:
            return {}
        fragments = {name: [tensor] for name, tensor in (self.state.get("frozen_param_fragments") or {}).items()}
        for rank in range(1, self.checkpoint_files.dp_size):
            file, state = self.checkpoint_files.load_model_file(self.mp_rank, rank)
            with file.wrap_parse_errors():
                for name, shards in fragments.items():
                    shards.append(state["frozen_param_fragments"][name])
        if not all(isinstance(shard, FileTensor) for shards in fragments.values() for shard in shards):
            raise TypeError("a frozen weight is not a tensor")
        return fragments
