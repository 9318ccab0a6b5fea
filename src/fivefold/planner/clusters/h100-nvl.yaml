base: h100-pcie
description: 8 H100 NVL 94 GB a node, joined by PCIe, 200 Gb/s for each node
basis: data sheets, with the kernel efficiencies of h100; not calibrated
device:
  name: H100 NVL
  memory_gib: 93.5
  tflops: {fp32: 60, bf16: 835, fp16: 835, fp8: 1670}
  memory_gb_s: 3900
  price_per_hour: 2.8
