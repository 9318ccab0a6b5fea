"""Data, tensor, pipeline, context and expert parallelism, applied to an unmodified model, and process management.

Every collective's backward pass is its exact adjoint, and every gradient is summed over all ranks that hold the
parameter. These two invariants make any combination equal to the single-process result.
"""
