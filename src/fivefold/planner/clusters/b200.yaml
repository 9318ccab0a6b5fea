base: h100
description: 8 B200 180 GB a node, NVLink inside, 400 Gb/s InfiniBand for each GPU
basis: data sheets, with typical kernel efficiencies; not calibrated
device:
  name: B200
  memory_gib: 179
  tflops: {fp32: 75, bf16: 2250, fp16: 2250, fp8: 4500}
  memory_gb_s: 7700
  price_per_hour: 5.5
node: {link_gb_s: 720}
software: {matmul: 0.62, fp8_matmul: 0.54, attention: 0.2}  # PyTorch's flash kernels are not written for this chip
