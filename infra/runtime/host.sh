#!/bin/bash
# Runs on every host of the pod at boot: fetches the agent, and keeps it running.
set -u

# Unattended upgrades hold apt's lock, restart containerd and move NVIDIA's libraries.
stop_upgrades() {
  local units=(apt-daily{,-upgrade}.{timer,service} unattended-upgrades.service)
  systemctl mask "${units[@]}"
  systemctl stop "${units[@]}"
}

install_package() {
  export DEBIAN_FRONTEND=noninteractive
  dpkg --configure --pending # what a stopped upgrade left half done
  apt-get update && apt-get install --yes "$1"
}

add_nvidia_repository() {
  local site=https://nvidia.github.io/libnvidia-container key=/usr/share/keyrings/meshpod-nvidia.asc
  curl --silent --show-error --fail --location --max-time 60 --output "$key" "$site/gpgkey" &&
    tee /etc/apt/sources.list.d/meshpod-nvidia.list <<<"deb [signed-by=$key] $site/stable/deb/amd64 /"
}

install_engine() {
  # The toolkit comes first: Docker looks for it when it starts, and the agent uses Docker at once.
  if command -v nvidia-smi && ! command -v nvidia-ctk; then
    add_nvidia_repository && install_package nvidia-container-toolkit || return
    systemctl try-restart docker
  fi
  command -v docker || install_package docker.io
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
  {
    stop_upgrades
    until install_engine; do sleep 10; done
  } &
  while true; do
    fetch_agent && python3 -u -m infra.runtime.agent
    sleep "${MESHPOD_TICK_SECONDS:-5}"
  done
}

cd "$(mktemp -d "${TMPDIR:-/var/tmp}/meshpod.XXXXXX")" || exit
echo "meshpod: the agent's log is $PWD/agent.log"
keep_running </dev/null >agent.log 2>&1 &
