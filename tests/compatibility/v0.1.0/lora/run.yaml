task: causal_lm
model:
  source: model
  init: pretrained
  overrides: {}
  freeze: []
  qk_norm: false
  lora:
    rank: 2
    alpha: null
    dropout: 0.0
    targets: []
data:
  train:
  - path: text.jsonl
    weight: 1.0
  validation: []
  tokenizer: null
  seq_len: 16
  packing: true
  shuffle: true
  truncate: false
  text_column: null
  chat_template: null
  mask_rate: 0.15
  whole_word: false
  overlap: null
  max_answer_tokens: 30
  cache_dir: null
batch:
  global_size: 4
  global_tokens: null
  micro_size: auto
optimizer:
  name: adamw
  lr: 0.01
  base_width: null
  weight_decay: 0.1
  decay_vectors: false
  independent_decay: null
  clip_norm: 1.0
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  bias_correction: true
  momentum: null
  trust_min: 0.01
  trust_max: 10.0
schedule:
  name: constant
  warmup_steps: 0
  final_ratio: null
  decay_fraction: 0.1
  deepspeed: null
z_loss: 0.0
steps: 3
seed: 0
device: cpu
precision: fp32
compile: false
recompute: none
deterministic: false
parallel:
  auto: false
  dp: 1
  zero: 0
  tp: 1
  pp: 1
  cp: 1
  ep: 1
  shard_size: null
  sequence_parallel: true
  schedule: 1f1b
  stages_per_rank: 2
  context: ring
  offload: none
  timeout_s: 600.0
checkpoint:
  every: 100
  keep: 3
  init_from: null
eval:
  every: 100
  max_sequences: null
monitor:
  enabled: true
  every: 20
  quantiles: []
  transforms: []
  max_attention_logit: 500.0
  spike_sigmas: 6.0
  recover: true
  patience: 8
  max_rollbacks: 3
  max_skips: 10
  wandb: null
output: lora
