# paxml's scaling series, 8.3B parameters, for a100-128.
base: pax-1b
batch_per_device: 4
model: {layers: 40, width: 4096, heads: 64}
mesh: {replica: -1, tensor: 4}
