"""The trainer's backend for transformers causal language models that have no built-in implementation."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fivefold.backends import state_io
from fivefold.backends.base_engine import BaseEngine
from fivefold.backends.torch_backend import TorchBackend
from fivefold.checkpoint import Checkpoint
from fivefold.checkpoint.formats import hf
from fivefold.config import RunConfig
from fivefold.data import IGNORE_INDEX
from fivefold.distributed.bucket import StoragePolicy
from fivefold.distributed.mesh import DeviceMesh
from fivefold.distributed.module_sharding.binding import bind_parameters
from fivefold.distributed.module_sharding.meta_init import MetaInitializer, replace_meta_parameters
from fivefold.distributed.module_sharding.module_state import ShardedModuleState
from fivefold.models.common.inputs import Batch
from fivefold.models.fallback.training_semantics import (
    AuxiliaryLosses,
    LengthDependentRope,
    freeze_other_modalities,
    iterate_settings,
)
from fivefold.models.fallback.transformers_model import TransformersModel
from fivefold.models.fallback.weight_mapping import build_meta_model, map_source_names
from fivefold.utils.errors import UserError

_MAX_PADDING_RATIO = 1.25
"""Upper limit of a forward pass's padded token count divided by its unpadded token count."""


class _Document(NamedTuple):
    input_ids: np.ndarray
    targets: np.ndarray
    location: tuple[int, int]
    """(index of its sequence in the run, start offset in that sequence)."""


class TransformersBackend(TorchBackend):
    """Puts each document in a separate row, because not every model can mask attention between packed documents."""

    state: ShardedModuleState

    def __init__(
        self,
        architecture: TransformersModel,
        config: RunConfig,
        mesh: DeviceMesh,
        device: torch.device,
        dtype: torch.dtype,
        is_compiled: bool,
    ) -> None:
        self._is_version_1 = architecture.semantics_version == 1
        # transformers' default attention, SDPA, ignores soft-capping.
        soft_cap = dict(iterate_settings(architecture.hf_config)).get("attn_logit_softcapping")
        is_soft_capped = soft_cap and not self._is_version_1
        options = {"attn_implementation": "eager"} if is_soft_capped else {}
        self.module = build_meta_model(architecture.hf_config, **options).to(torch.float32)
        if not self._is_version_1:
            freeze_other_modalities(self.module)
        uninitialized_parameters = set(replace_meta_parameters(self.module, device).values())
        storage_policy = StoragePolicy(device, dtype, mesh.layout.zero, mesh.layout.offload)
        state = bind_parameters(
            self.module, config, mesh, storage_policy, uninitialized_parameters=uninitialized_parameters, will_load=True
        )
        state.model.architecture = architecture
        BaseEngine.__init__(self, state.model, state, config, is_compiled)
        self.initial_buffers = {name: buffer.clone() for name, buffer in state.model.get_buffers().items()}
        self._auxiliary_losses = AuxiliaryLosses(self.module)
        self._rope = LengthDependentRope(self.module)
        self._balance_weight = self._auxiliary_losses.balance_weight
        self._z_loss_weight = config.z_loss + self._auxiliary_losses.z_loss_weight
        text_config = self.module.config.get_text_config()
        if self._is_version_1:
            is_balanced = getattr(text_config, "output_router_logits", False)
            self._balance_weight = getattr(text_config, "router_aux_loss_coef", 0.0) if is_balanced else 0.0
            self._z_loss_weight = config.z_loss
        dropout_rates = [
            value for key, value in iterate_settings(text_config.to_dict()) if "drop" in key or "jitter" in key
        ]
        dropout_rates += [child.p for child in self.module.modules() if isinstance(child, nn.Dropout)]
        self._isolates_documents = bool(self._balance_weight) or any(
            rate for rate in dropout_rates if isinstance(rate, float)
        )
        """Dropout masks and the expert balance loss must not depend on which documents share a forward pass."""

    def _can_share_pass(self, length: int, other_length: int) -> bool:
        if self._isolates_documents and self.module.training:
            return False
        return self._is_version_1 or self._rope.has_same_frequencies(length, other_length)

    def _run_micro_batches(self, batches: Sequence[Batch], token_scale: float | None, scale: float | None) -> Tensor:
        sums = torch.zeros(2, dtype=torch.float64, device=self.state.device)
        is_training = scale is not None
        self.module.train(is_training)
        if is_training and not self._is_version_1:
            self._auxiliary_losses.check_supported()
        if is_training:
            self.state.begin_step(len(batches))
        document_groups = (group for batch in batches for group in _group_documents(batch, self._can_share_pass))
        for documents in document_groups:
            with torch.set_grad_enabled(is_training), self._seed_rng(documents[0]):
                losses, log_z, balance_loss = self._compute_token_losses(documents)
                sums += torch.stack([losses, log_z]).detach().sum(1, dtype=torch.float64)
                if scale is not None and token_scale is not None:
                    loss_sum = losses.sum() + self._z_loss_weight * log_z.square().sum()
                    scaled_loss = loss_sum * scale + balance_loss * token_scale
                    with torch.autograd.set_multithreading_enabled(False), self.state.track_backward():
                        scaled_loss.backward()
                    if self.state.on_demand:
                        self.state.on_demand.end_pass()
        if is_training:
            self.state.end_step()
        elif self.state.on_demand:
            self.state.on_demand.end_pass(ends_step=True)
        return sums

    def _compute_token_losses(self, documents: list[_Document]) -> tuple[Tensor, Tensor, Tensor | float]:
        """Return each labelled token's loss and log Z, and the expert balance loss summed over all tokens."""
        device = self.state.device
        dtype = self.state.dtype
        max_length = len(documents[0].input_ids)

        def pad_rows(rows: list[np.ndarray], pad_value: int) -> Tensor:
            """Pad on the right, where causal attention cannot see the padding."""
            rows = [np.pad(row, (0, max_length - len(row)), constant_values=pad_value) for row in rows]
            return torch.from_numpy(np.stack(rows)).to(device)

        input_ids = pad_rows([document.input_ids for document in documents], 0)
        targets = pad_rows([document.targets for document in documents], IGNORE_INDEX)
        is_balanced = bool(self._balance_weight) and self.module.training
        options = {"output_router_logits": True} if is_balanced else {}
        if not self._is_version_1:
            self._rope.reset_cache()
        with torch.autocast(device.type, dtype) if dtype != torch.float32 else nullcontext():
            output = self.module(input_ids=input_ids, use_cache=False, return_dict=True, **options)
        has_label = targets != IGNORE_INDEX
        logits = output.logits[has_label].float()
        log_z = logits.logsumexp(1)
        losses = log_z - logits.gather(1, targets[has_label][:, None])[:, 0]
        if not is_balanced:
            return losses, log_z, 0.0
        balance_loss = self._balance_weight * input_ids.numel() * self._auxiliary_losses.compute_balance_loss(output)
        return losses, log_z, balance_loss

    @contextmanager
    def _seed_rng(self, document: _Document) -> Iterator[None]:
        device = self.state.device
        seed = hashlib.blake2b(repr((self.config.seed, document.location)).encode(), digest_size=8).digest()
        is_cuda = device.type == "cuda"
        with torch.random.fork_rng([device] if is_cuda else []):
            manual_seed = torch.cuda.manual_seed if is_cuda else torch.default_generator.manual_seed
            manual_seed(int.from_bytes(seed))
            yield


def _group_documents(batch: Batch, can_share_pass: Callable[[int, int], bool]) -> Iterator[list[_Document]]:
    """Yield the documents of each forward pass: groups of similar length, in descending order of length."""
    is_token = batch.sequence_indices >= 0
    input_ids = batch.input_ids[is_token]
    targets = batch.targets[is_token]
    sequence_indices = batch.sequence_indices[is_token]
    offsets = batch.offsets[is_token]
    starts = np.flatnonzero(batch.positions[is_token] == 0).tolist()
    documents = [
        _Document(input_ids[start:stop], targets[start:stop], (int(sequence_indices[start]), int(offsets[start])))
        for start, stop in zip(starts, [*starts[1:], len(input_ids)], strict=False)
    ]
    group: list[_Document] = []
    for document in sorted(documents, key=lambda document: -len(document.input_ids)):
        lengths = [len(member.input_ids) for member in (*group, document)]
        has_excess_padding = len(lengths) * lengths[0] > _MAX_PADDING_RATIO * sum(lengths)
        if group and (has_excess_padding or not can_share_pass(lengths[0], lengths[-1])):
            yield group
            group = []
        group.append(document)
    if group:
        yield group


@state_io.load_weights.register
def _load_weights(engine: TransformersBackend, checkpoint: Checkpoint | None) -> list[str]:
    model = engine.state.model
    for name, buffer in model.get_buffers().items():
        buffer.copy_(engine.initial_buffers[name])
    notes = []
    if checkpoint is None:
        initializer = MetaInitializer(engine.module, engine.config.seed, None)
        engine.state.initialize_parameters(initializer, engine.state.bindings)
    elif checkpoint.format == "hf" and _needs_conversion(engine, checkpoint):
        _load_with_transformers(engine, checkpoint.path)
    else:
        notes = state_io.load_module(engine, checkpoint, strict=None)
    engine.state.sync_parameters_from_masters(engine.state.buckets)
    return notes


def _needs_conversion(engine: TransformersBackend, checkpoint: Checkpoint) -> bool:
    model = engine.state.model
    if not all(hf.find_stored_name(checkpoint, name, model.aliases) for name in model.parameter_specs):
        return True
    return bool(map_source_names(engine.module, checkpoint).converted)


def _load_with_transformers(engine: TransformersBackend, checkpoint_directory: str) -> None:
    """Load through `from_pretrained`, which renames and stacks the tensors of some model families."""
    loaded_model, loading_info = type(engine.module).from_pretrained(
        checkpoint_directory,
        config=engine.module.config,
        dtype="auto",
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    invalid_keys = sorted(map(str, (*loading_info["missing_keys"], *loading_info["mismatched_keys"])))
    if invalid_keys:
        raise UserError(f"{checkpoint_directory} has no weight of the expected name and shape for {invalid_keys[0]}")
    tensors = loaded_model.state_dict()
    model = engine.state.model
    for name, parameter in model.parameters.items():
        engine.state.set_master(parameter, tensors[name])
    for name, buffer in model.get_buffers().items():
        buffer.copy_(tensors[name])
