description: 8 H100 SXM 80 GB a node, NVLink inside, 400 Gb/s InfiniBand for each GPU
basis: kernel rates calibrated on steps measured on one H100; links from data sheets
device:
  name: H100
  memory_gib: 79.6
  tflops: {fp32: 67, bf16: 989, fp16: 989, fp8: 1979}
  memory_gb_s: 3350
  host_gb_s: 50
  price_per_hour: 3.0
node: {devices: 8, host_memory_gib: 2048, link_gb_s: 360}
network: {gb_s: 50}
# benchmarks/planner_h100.py checks these against the measured steps.
software:
  matmul: 0.81
  fp8_matmul: 0.7
  memory: 0.95  # above what a kernel reaches, since part of a matmul's traffic overlaps its arithmetic
  logit_bytes: 4
  accumulation_bytes: 4
  fp8_cast_bytes: 0.6
  fp8_head_backward: true
  layer_us: 2400
  graph_layer_us: 50
  step_ms: 2
