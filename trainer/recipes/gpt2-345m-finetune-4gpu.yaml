# The same fine-tune on four GPUs, tensor 2 x pipeline 2, with lengths in samples.
base: gpt2-345m-finetune
samples: 5000
batch: 16
mesh: {replica: -1, tensor: 2, stage: 2}
optimizer: {decay_samples: 4000}
