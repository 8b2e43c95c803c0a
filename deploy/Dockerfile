# One image for head, workers and MLflow. From the repository's root:  docker build -f deploy/Dockerfile -t farm .
# It needs no CUDA base: PyTorch's wheels bring the libraries, and the container runtime brings the driver.
FROM python:3.12-slim-bookworm

# Triton, Inductor and TVM's export compile C and C++. KubeRay probes with wget; `ray up` copies with rsync.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md deploy/constraints.txt /src/
COPY farm /src/farm
# TVM needs more of CUDA's headers than PyTorch brings. They come second, so that they get the version that it chose.
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[postgres,models]" \
    && pip install --no-cache-dir "cuda-toolkit[cudart,nvrtc,cccl,crt]" \
    && rm -rf /src

# A new volume takes its owner from the folder that it covers.
RUN useradd --create-home --uid 1000 farm && install -d -o farm -g farm /srv/farm /srv/locks /srv/mlflow
USER 1000
WORKDIR /home/farm

# Ray asks the clouds' metadata addresses where it is, unless it finds this file.
RUN echo '{}' > ray_bootstrap_config.yaml

# Ray would run workers, and so timings, at a low priority.
ENV FARM_HOME=/srv/farm \
    MLFLOW_DISABLE_TELEMETRY=true \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled:// \
    RAY_worker_niceness=0

CMD ["farm", "--help"]
