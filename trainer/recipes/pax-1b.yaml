# paxml's scaling series, 1.3B parameters, for a100-128.
# The series keeps paxml's sizes, batches, meshes and optimizer, on the GPT-2 block in bfloat16.
steps: 300000
batch_per_device: 4
sequence_length: 2048
tokenizer: openai-community/gpt2
remat: full
model: {layers: 24, width: 2048, heads: 32, vocab_size: 51200, norm_epsilon: 1.0e-6}
mesh: {replica: -1}
optimizer:
  learning_rate: 2.5e-4
  schedule: exponential
  warmup_steps: 4000
  decay_steps: 300000
  beta2: 0.99
  epsilon: 1.0e-6
  clip: 5.0
eval: {every: 1000, batches: 10}
checkpoint: {every: 5000, minutes: 30}
