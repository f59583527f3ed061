# paxml's scaling series, 20.3B parameters in 4 stages, for a100-640.
# The published plan gives its "40B" the dimensions of the 20B model, and so does this.
base: pax-1b
batch_per_device: 2.25
microbatch: 2
model: {layers: 44, width: 6144, heads: 48}
mesh: {replica: -1, tensor: 8, dcn: {stage: 4}}
