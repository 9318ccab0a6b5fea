"""Tile, block and chunk sizes of the kernels. The planner's memory model imports them, so this module avoids torch."""

CPU_LOGIT_BLOCK_COLUMNS = 2048
"""Vocabulary columns in one block of logits on a CPU."""
MAX_FP32_REDUCTION_LENGTH = 256
"""Probabilities summed by one fp32 matmul. oneDNN sums sequentially, so a longer sum loses the small probabilities."""
CPU_CHUNK_BYTES, GPU_CHUNK_BYTES = 2**27, 2**31
"""The maximum size of one chunk of logits."""
MAX_SAVED_KEYS_PER_HEAD_DIM = 10
"""A CPU saves the attention weights for backward if the mean key count of a query is at most this x head_dim."""
MAX_CPU_SDPA_MULTIPLICATIONS = 2**21
"""A CPU uses PyTorch's SDPA if the attention scores need at most this many multiplications."""
CPU_ATTENTION_TILE, GPU_ATTENTION_TILE = (128, 2**21), (1024, 2**28)
"""Blocked attention: the query count of a tile, and the maximum score count of a tile with several sequences."""
KEY_ALIGNMENT = 64
"""A tile's keys are rounded to this, since oneDNN generates code for every new shape."""
EXPERT_ROW_ALIGNMENT = 16
"""An expert's rows are rounded to this, for the same reason, and because grouped kernels need aligned groups."""
MIN_COMPILE_ELEMENTS = 2**17
"""Elements in a micro-batch's residual stream. Below this, calls cost more than fusion saves."""


def get_token_alignment(token_count: int, on_cpu: bool) -> int:
    """A ragged micro-batch is padded to a multiple of the result. On a GPU every length needs its own CUDA graph."""
    return 64 if on_cpu else max(128, 2 ** token_count.bit_length() // 32)


def get_head_row_count(labelled_count: int, token_count: int, on_cpu: bool) -> int:
    """The head's row count: labelled rows, padded with unlabelled rows to limit the number of distinct shapes."""
    cpu_alignment = 64 if labelled_count > 512 else 16
    alignment = cpu_alignment if on_cpu else max(1, token_count // 1024) * 64
    return min(token_count, max(1, -(-labelled_count // alignment)) * alignment)


def get_logit_block_columns(vocab_size: int, on_cpu: bool) -> int:
    """A GPU uses one block, except for an unaligned remainder, which would prevent cuBLAS's fast kernels."""
    if on_cpu:
        return CPU_LOGIT_BLOCK_COLUMNS
    if vocab_size % 16 == 0 or vocab_size < 64:
        return vocab_size
    return vocab_size // 64 * 64


def get_logit_chunk_rows(row_count: int, vocab_size: int, itemsize: int, on_cpu: bool) -> int:
    """The row count of one chunk of logits."""
    chunk_count = max(1, -(-row_count * vocab_size * itemsize // (CPU_CHUNK_BYTES if on_cpu else GPU_CHUNK_BYTES)))
    return max(64, -(-row_count // (64 * chunk_count)) * 64)
