# Megatron-LM's fine-tune of GPT-2 medium on one GPU.
base: gpt2-345m
init_from: openai-community/gpt2-medium
model: {max_positions: 1024}
steps: 1000
batch: 8
microbatch: 4
remat: full
optimizer: {decay_steps: 800}
