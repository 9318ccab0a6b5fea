base: h100
description: 8 H200 SXM 141 GB a node, NVLink inside, 400 Gb/s InfiniBand for each GPU
basis: data sheets, with the kernel efficiencies of h100; not calibrated
device: {name: H200, memory_gib: 140.4, memory_gb_s: 4800, price_per_hour: 3.8}
