description: What no meshpod stack may do.
runtime:
  name: python
  options:
    toolchain: pip
    virtualenv: ../../.venv
