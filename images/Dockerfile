# The trainer, for PLATFORM = tpu, cuda or cpu. `pulumi up` builds it; by hand:
#   docker build -f images/Dockerfile --build-arg PLATFORM=tpu .
# TPU v2 and v3 also need --build-arg PINS=tpu-v3.
# The Docker SDK has no BuildKit, so this file uses none of its syntax.
ARG BASE=python:3.12-slim-bookworm
ARG PLATFORM=tpu
ARG PINS=${PLATFORM}
FROM ${BASE}

ARG PINS
ARG PIP_INDEX_URL

# The dependencies are a layer of their own: a change of code pushes and pulls only the code.
COPY images/requirements-${PINS}.txt /opt/requirements.txt
RUN python3 -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir --no-deps -r /opt/requirements.txt \
 && printf '#!/bin/sh\nexec python -m trainer "$@"\n' > /opt/venv/bin/trainer \
 && chmod +x /opt/venv/bin/trainer

# With a platform named first, JAX fails where it would otherwise fall back to the CPU.
ARG PLATFORM
ENV PATH=/opt/venv/bin:${PATH} \
    PYTHONPATH=/opt/meshpod \
    PYTHONUNBUFFERED=1 \
    JAX_PLATFORMS=${PLATFORM},cpu

COPY trainer /opt/meshpod/trainer
# A stack that names a ready `image` and no `control.image` runs its controller here too.
COPY infra/__init__.py /opt/meshpod/infra/__init__.py
COPY infra/runtime /opt/meshpod/infra/runtime

WORKDIR /work
CMD ["trainer", "--help"]
