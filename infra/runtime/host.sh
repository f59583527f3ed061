#!/bin/bash
# Runs on every host of the pod at boot: fetches the agent, and keeps it running.
set -u

install_engine() {
  if ! command -v docker; then
    apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes docker.io || return
  fi
  if command -v nvidia-smi && ! command -v nvidia-ctk; then
    DEBIAN_FRONTEND=noninteractive apt-get install --yes nvidia-container-toolkit &&
      systemctl restart docker
  fi
}

fetch_agent() {
  python3 - <<'PYTHON'
import json, os, pathlib, urllib.request

def get(url, headers):
    return urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=30).read()

def metadata(path):
    server = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    return get(f"http://{server}/computeMetadata/v1/instance/{path}", {"Metadata-Flavor": "Google"})

bucket = metadata("attributes/meshpod-control-bucket").decode()
token = json.loads(metadata("service-accounts/default/token"))["access_token"]
storage = os.environ.get("STORAGE_EMULATOR_HOST", "https://storage.googleapis.com")
url = f"{storage}/storage/v1/b/{bucket}/o/agent.json?alt=media"
for name, source in json.loads(get(url, {"Authorization": f"Bearer {token}"}))["files"].items():
    pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(name).write_text(source, encoding="utf-8")
PYTHON
}

keep_running() {
  # apt is often locked at boot. Meanwhile the agent runs, and reports why it cannot pull.
  until install_engine; do sleep 10; done &
  while true; do
    fetch_agent && python3 -u -m infra.runtime.agent
    sleep "${MESHPOD_TICK_SECONDS:-5}"
  done
}

cd "$(mktemp -d "${TMPDIR:-/var/tmp}/meshpod.XXXXXX")" || exit
echo "meshpod: the agent's log is $PWD/agent.log"
keep_running </dev/null >agent.log 2>&1 &
