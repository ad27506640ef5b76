# One image for Ray's nodes, the deployments, and the Prefect and MLflow servers.
# Build it from the project's root: docker build --file infra/Dockerfile --tag flipdial .
FROM python:3.11-slim

# KubeRay's health probes use wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /source/
COPY flipdial /source/flipdial
COPY flows /source/flows
COPY tasks /source/tasks
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[servers]' 'ray[default]' && rm -rf /source

# Prefect, Ray, MLflow, Hugging Face and Gradio report usage to their makers unless they are told not to.
ENV DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    HF_HUB_DISABLE_TELEMETRY=1 \
    GRADIO_ANALYTICS_ENABLED=False

RUN useradd --create-home --uid 1000 flipdial
USER 1000
WORKDIR /home/flipdial
# A Ray head asks the cloud providers' metadata addresses where it is, unless its home holds this file.
# The folders are for volumes, which take their owner from the image.
RUN echo '{}' > ray_bootstrap_config.yaml && mkdir -p .cache runs mlflow

CMD ["flipdial", "--help"]
