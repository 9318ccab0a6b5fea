base: h100-nvl
description: 8 H200 NVL 141 GB a node, joined by PCIe, 200 Gb/s for each node
basis: data sheets, with the kernel efficiencies of h100; not calibrated
device: {name: H200 NVL, memory_gib: 140.4, memory_gb_s: 4800, price_per_hour: 3.4}
