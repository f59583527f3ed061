config:
  meshpod:zone: europe-west4-a
  meshpod:max_hours: 1 # raise it for a real job
  meshpod:job:
    base: gpt2-345m
    output: runs/smoke
    steps: 200
    batch_per_device: 4
    tokenizer: bytes
    data:
      train: synthetic
