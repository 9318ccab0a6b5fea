"""Limits on in-flight communication. They determine peak memory, so the planner reads them too."""

MAX_REDUCTIONS_IN_FLIGHT = 2
"""Each holds a unit's full gradient."""
MAX_SENDS_IN_FLIGHT = 4
"""Each holds a micro-batch's residual stream."""
OFFLOADS_IN_FLIGHT = 2
"""Layer inputs that stay on the device while they are copied to the host."""
STREAMED_CHUNKS_IN_FLIGHT = 3
"""Chunks of offloaded optimizer state on the device: one each being uploaded, updated and downloaded."""
STREAMED_CHUNK_LENGTH = 2**23
"""In elements."""
