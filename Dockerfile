# docker build -t ddp-tutorial .
# The default base runs on GPUs and on CPUs. For a much smaller image that is CPU only:
# docker build -t ddp-tutorial --build-arg BASE=python:3.12-slim \
#     --build-arg PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu .
# For a driver before 580, or a V100 or an older GPU:
#     --build-arg BASE=pytorch/pytorch:2.14.1-cuda12.6-cudnn9-runtime
ARG BASE=pytorch/pytorch:2.14.1-cuda13.0-cudnn9-runtime
FROM ${BASE}
ARG PIP_EXTRA_INDEX_URL=

# webdataset opens a URL by running curl, which the base image does not have.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/*

COPY . /tmp/source
# The official image keeps torch in the system's Python, which pip otherwise refuses to change.
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python -m pip install --no-cache-dir /tmp/source \
    && rm -rf /tmp/source \
    && useradd --create-home --uid 10001 learner

# A numeric ID, so that Kubernetes can check runAsNonRoot.
USER 10001
WORKDIR /home/learner
ENV PYTHONUNBUFFERED=1
CMD ["ddp-tutorial", "doctor"]
