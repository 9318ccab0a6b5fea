# Fitted by benchmarks/planner_published.py to the runs of Hugging Face's Ultra-Scale Playbook (Apache-2.0).
base: h100
description: AWS p5, 8 H100 SXM 80 GB a node, NVLink inside, 3,200 Gb/s EFA for each node
basis: >-
  calibrated on nanotron's runs in the Ultra-Scale Playbook, so its speeds carry nanotron's kernel efficiency,
  overlap and stalls
network: {latency_us: 20.9, stall_us: 141}
software:
  matmul: 0.677
  fp8_matmul: null
  memory: 0.426
  network: 0.59
  logit_bytes: 17.2
  accumulation_bytes: 10
  fp8_cast_bytes: 0
  fp8_head_backward: false
  layer_us: 1770
  graph_layer_us: null
  step_ms: 5
  collective_us: 251
  pipeline_rank_us: 210
  straggler_ms: 735
  crowded: 0.68  # nanotron needs more memory than this trainer, so it is in trouble early
  crowding: 1.25
  overlap: {tensor: 0.333, zero0: 0.7, zero1: 0, pipeline: 0}
