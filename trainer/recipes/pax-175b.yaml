# paxml's scaling series, 174.6B parameters in 8 stages, for a100-1024.
base: pax-1b
batch_per_device: 1.5
microbatch: 1
model: {layers: 96, width: 12288, heads: 96}
mesh: {replica: -1, tensor: 8, dcn: {stage: 8}}
