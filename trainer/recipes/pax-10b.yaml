# paxml's scaling series, 10.3B parameters, for a100-640.
base: pax-1b
batch_per_device: 2.25
model: {layers: 32, width: 5120, heads: 40}
mesh: {replica: -1, tensor: 8}
