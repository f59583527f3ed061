name: meshpod
description: Rent a pod and train a language model on it.
runtime:
  name: python
  options:
    toolchain: pip
    virtualenv: .venv
stackConfigDir: infra/stacks
