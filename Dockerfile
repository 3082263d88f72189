# The image that Elastic tasks run in. It holds no workflow: `pyflyte run --remote` sends the code.
#   docker build -t REGISTRY/elastic:cpu .
#   docker build -t REGISTRY/elastic:cuda --build-arg TORCH=cuda .

# Any image whose python3 is 3.10 to 3.12 and has the venv module.
ARG BASE=docker.io/library/python:3.11.13-slim-bookworm
FROM ${BASE}

# No CUDA base is needed: torch's CUDA build brings its libraries, and the node brings the driver.
ARG TORCH=cpu
ARG TORCH_VERSION=2.13.0
# For TORCH=cuda. 13.0 needs driver 580 on the nodes, and 12.6 runs on older ones.
ARG CUDA_VERSION=13.0
ARG TORCH_CUDA_INDEX=https://download.pytorch.org/whl
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
# For a mirror or a folder of wheels. pip reads these while the image is built, and they do not stay in it.
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_CERT
ARG PIP_NO_CACHE_DIR=1
ARG PIP_DISABLE_PIP_VERSION_CHECK=1

ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1

RUN case "$TORCH" in \
      cpu) build=cpu index="$TORCH_CPU_INDEX" ;; \
      cuda) build="cu$(echo "$CUDA_VERSION" | tr -d .)"; index="${TORCH_CUDA_INDEX:+$TORCH_CUDA_INDEX/$build}" ;; \
      *) echo "TORCH=$TORCH is not valid: use cpu or cuda." >&2; exit 1 ;; \
    esac \
    && python3 -m venv /opt/venv \
    && pip install ${index:+--index-url "$index"} "torch==$TORCH_VERSION+$build"

# NCCL loads these at run time. Without them it falls back from InfiniBand and RoCE to TCP.
RUN if [ "$TORCH" = cuda ]; then \
      apt-get update \
      && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers librdmacm1 \
      && rm -r /var/lib/apt/lists/*; \
    fi

# The dependencies, from setup.py alone, so that a change to the source does not install them again.
ARG EXTRAS=examples
COPY setup.py pyproject.toml /src/
RUN touch /src/README.md \
    && pip install "/src${EXTRAS:+[$EXTRAS]}" \
    && pip uninstall -y flytekitplugins-elastic

COPY README.md LICENSE /src/
COPY flytekitplugins_elastic /src/flytekitplugins_elastic
RUN pip install --no-deps /src \
    && rm -r /src \
    && useradd --uid 1000 --user-group --create-home flyte

# Where GKE mounts the GPU driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
# A number, so that Kubernetes can verify runAsNonRoot. Flyte unpacks the code into the working folder.
USER 1000:1000
ENV HOME=/home/flyte
WORKDIR /home/flyte
# Flyte passes its command as arguments, so the base's entry point must not stay.
ENTRYPOINT []
CMD ["flyte-elastic", "--help"]
