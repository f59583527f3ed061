base: tiny
objective: pairs
tokenizer: llama
model: {family: llama, layers: 1, width: 8, heads: 2}
data: {train: pairs.jsonl, split: "1"}
sequence_length: 32
batch: 4
precision: float32
log_every: 1
eval: {every: 0}
optimizer: {schedule: constant, warmup_steps: 0}
