# Not a pod: the identity with which GitHub Actions previews the other stacks. See docs/ci.md.
config:
  meshpod:repository: YOUR_ORG/YOUR_REPOSITORY
