# paxml's scaling series, 5.0B parameters, for a100-160.
base: pax-1b
batch_per_device: 8
model: {layers: 24, width: 4096, heads: 32}
mesh: {replica: -1, tensor: 2}
