config:
  meshpod:provisioning: spot
  meshpod:zone: us-west4-a
  meshpod:max_hours: 1 # raise it for a real job
  meshpod:job:
    base: gpt2-124m
    output: runs/smoke
    steps: 200
    batch_per_device: 4
    tokenizer: bytes
    data:
      train: synthetic
