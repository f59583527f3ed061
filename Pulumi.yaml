name: meshpod
description: Rent a pod and train a language model on it.
runtime:
  name: python
  options:
    virtualenv: .venv
stackConfigDir: infra/stacks
