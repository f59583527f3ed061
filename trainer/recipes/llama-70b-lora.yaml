# Fine-tune Llama 3.1 70B with LoRA, which needs HF_TOKEN.
base: llama-8b-lora
init_from: meta-llama/Llama-3.1-70B
tokenizer: meta-llama/Llama-3.1-70B
model: {layers: 80, width: 8192, heads: 64, mlp_width: 28672}
