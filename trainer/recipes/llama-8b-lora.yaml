# Fine-tune Llama 3.1 8B with LoRA, which needs HF_TOKEN. init_from takes any other Llama.
base: llama-8b
batch: 32
sequence_length: 2048
lora: {rank: 16}
optimizer: {learning_rate: 2.0e-4, weight_decay: 0}
