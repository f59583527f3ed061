config:
  meshpod:zone: us-central1-a
  meshpod:max_hours: 1 # raise it for a real job
  meshpod:job:
    base: pax-1b
    output: runs/smoke
    steps: 20
    tokenizer: bytes
    data:
      train: synthetic
