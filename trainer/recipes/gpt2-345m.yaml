# GPT-2 medium, pretrained with Megatron-LM's settings.
steps: 500000
batch: 512
sequence_length: 1024
tokenizer: openai-community/gpt2
model: {layers: 24, width: 1024, heads: 16, vocab_size: 50257, dropout: 0.1}
data: {split: "949,50,1"}
optimizer:
  learning_rate: 1.5e-4
  schedule: cosine
  min_learning_rate: 1.0e-5
  warmup_fraction: 0.01
  weight_decay: 0.01
  clip: 1.0
log_every: 10
eval: {every: 100, batches: 10}
checkpoint: {every: 500}
