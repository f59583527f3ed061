#!/bin/bash
# Runs on the control VM, under Container-Optimized OS: keeps the controller running, from the
# image that the metadata names. Until a new image is known to load, the old one watches the pod.
set -u

metadata() {
  curl --silent --fail --max-time 30 --header 'Metadata-Flavor: Google' \
    "http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1/instance/$1"
}

pull() {
  local registry=${1%%/*}
  case $registry in *.pkg.dev | gcr.io | *.gcr.io)
    metadata service-accounts/default/token | sed -E 's/.*"access_token": *"([^"]*)".*/\1/' |
      docker login --username oauth2accesstoken --password-stdin "$registry"
    ;;
  esac
  docker pull --quiet "$1"
}

keep_running() {
  local image='' wanted bucket controller=''
  while true; do
    if wanted=$(metadata attributes/meshpod-image) && [[ $wanted != "$image" ]] &&
      bucket=$(metadata attributes/meshpod-control-bucket) && pull "$wanted" &&
      docker run --rm --network=host "$wanted" python -c 'import infra.runtime.controller'; then
      image=$wanted controller=''
    fi
    if [[ $image ]] && ! kill -0 "$controller" 2>/dev/null; then
      docker rm --force meshpod-controller >/dev/null 2>&1
      # No --init, which this OS may lack and a controller with no children does not need.
      docker run --rm --name meshpod-controller --network=host "$image" \
        python -m infra.runtime.controller "$bucket" &
      controller=$!
    fi
    sleep "${MESHPOD_TICK_SECONDS:-5}"
  done
}

# The home folder is read-only.
DOCKER_CONFIG=$(mktemp -d "${TMPDIR:-/var/tmp}/meshpod.XXXXXX") || exit
export DOCKER_CONFIG
echo '{}' >"$DOCKER_CONFIG/config.json" # Podman, unlike Docker, wants the file to exist
echo "meshpod: the controller's log is $DOCKER_CONFIG/controller.log"
keep_running </dev/null >"$DOCKER_CONFIG/controller.log" 2>&1 &
