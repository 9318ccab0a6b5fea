base: h100
description: 8 H100 PCIe 80 GB a node, no NVLink, 200 Gb/s for each node
basis: data sheets, with the kernel efficiencies of h100; not calibrated
device:
  name: H100 PCIe
  tflops: {fp32: 51, bf16: 756, fp16: 756, fp8: 1513}
  memory_gb_s: 2000
  price_per_hour: 2.4
node: {host_memory_gib: 1024, link_gb_s: 30, link_us: 5}
network: {gb_s: 3.1}
