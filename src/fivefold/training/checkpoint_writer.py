"""Starts writing a backend's tensors as a checkpoint, for the trainer and for `Engine`."""

from collections.abc import Collection, Mapping, Sequence

from fivefold.backends import state_io
from fivefold.backends.base_engine import BaseEngine
from fivefold.checkpoint import CheckpointMetadata, CheckpointStore, PendingSave, TensorShard
from fivefold.distributed.mesh import DeviceMesh


def start_checkpoint_save(
    store: CheckpointStore,
    backend: BaseEngine,
    mesh: DeviceMesh,
    metadata: CheckpointMetadata,
    job_token: str,
    *,
    protected_steps: Collection[int],
    keep_count: int | None = None,
    assets: Mapping[str, bytes] | None = None,
    extra_shards: Sequence[TensorShard] = (),
    include_frozen: bool = True,
) -> PendingSave:
    """Collective call, with the same `job_token` on all ranks. `keep_count` defaults to `checkpoint.keep`.

    `mesh` is that of the processes, which under XLA differs from the backend's mesh of devices.
    """
    excluded_keys = set() if include_frozen else {f"param/{name}" for name in metadata.frozen_names}
    shards = [shard for shard in state_io.iterate_shards(backend) if shard.key not in excluded_keys]
    return store.save(
        metadata.step,
        [*shards, *extra_shards],
        rank=mesh.rank,
        world_size=mesh.world.size,
        job_token=job_token,
        metadata=metadata,
        assets=dict(assets or {}),
        keep_count=backend.config.checkpoint.keep if keep_count is None else keep_count,
        timeout_s=backend.config.parallel.timeout_s,
        protected_steps=protected_steps,
    )
