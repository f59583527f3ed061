# paxml's scaling series, 20.3B parameters, for a100-640.
base: pax-1b
batch_per_device: 2.25
model: {layers: 44, width: 6144, heads: 48}
mesh: {replica: -1, tensor: 8}
