# GPT-2 small, with the settings of gpt2-345m.
base: gpt2-345m
model: {layers: 12, width: 768, heads: 12}
