# Full training of Qwen2.5-7B on one 80 GB H100 with 128 GiB of host memory. docs/memory.md has the budget.
model:
  source: Qwen/Qwen2.5-7B
data:
  train: corpus
  seq_len: 1024
batch: {global_size: 512, micro_size: 16}
optimizer: {lr: 1e-5, state_dtype: bf16}
schedule: {warmup_steps: 20}
precision: fp8
recompute: full
offload_activations: true
parallel: {offload: optimizer}
steps: 1000
output: runs/qwen2.5-7b
