# What a pull request does to the stacks, and what they will cost. docs/ci.md has the set-up.
# Values from the event reach a shell only as quoted variables.
name: Preview

on: pull_request

permissions:
  contents: read

concurrency:
  group: preview-${{ github.ref }}
  cancel-in-progress: true

env:
  BASE: ${{ github.event.pull_request.base.sha }}

jobs:
  # For forks, and until the identity exists: no credentials, and no right to comment.
  plan:
    if: >-
      github.event.pull_request.head.repo.full_name != github.repository
      || vars.MESHPOD_IDENTITY_PROVIDER == ''
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: make .venv/installed
      - run: .venv/bin/meshpod review --against "$BASE" >>"$GITHUB_STEP_SUMMARY"

  preview:
    if: >-
      github.event.pull_request.head.repo.full_name == github.repository
      && vars.MESHPOD_IDENTITY_PROVIDER != ''
    runs-on: ubuntu-latest
    timeout-minutes: 40
    permissions:
      contents: read
      id-token: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: pulumi/actions@v7 # with no command, it only installs Pulumi
      - run: make .venv/installed
      - uses: google-github-actions/auth@v3
        with:
          workload_identity_provider: ${{ vars.MESHPOD_IDENTITY_PROVIDER }}
          service_account: ${{ vars.MESHPOD_SERVICE_ACCOUNT }}
      - name: Preview the affected stacks
        run: .venv/bin/meshpod review --against "$BASE" --preview >"$RUNNER_TEMP/comment.md"
      - name: Keep one comment current
        if: ${{ !cancelled() }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: bash .github/comment.sh "$NUMBER" "$RUNNER_TEMP/comment.md"
