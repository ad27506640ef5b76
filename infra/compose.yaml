# A team's stack on one machine. The secrets go in infra/.env, as docs/cluster.md describes.
name: flipdial

x-flipdial: &flipdial
  image: flipdial
  pull_policy: never
  restart: unless-stopped
  init: true

x-s3: &s3
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ACCESS_KEY_ID: flipdial
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it in infra/.env}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-ray: &ray
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_TOKEN:?set it in infra/.env}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: flipdial
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, flipdial]
      interval: 3s
      retries: 40

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 port asks for a key, so the others stay inside the container.
    command: >-
      server -s3 -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
      -s3.allowedOrigins=none -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0
    environment:
      AWS_ACCESS_KEY_ID: flipdial
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it in infra/.env}
    ports: ["127.0.0.1:8333:8333"]
    volumes: [s3:/data]

  bucket:
    <<: *flipdial
    build: {context: .., dockerfile: infra/Dockerfile}
    pull_policy: build
    restart: on-failure
    command: [python, -c, "import s3fs; s3 = s3fs.S3FileSystem(); s3.exists('flipdial') or s3.mkdir('flipdial')"]
    environment: *s3
    depends_on: [s3]

  prefect:
    <<: *flipdial
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://flipdial:${POSTGRES_PASSWORD:?}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: flipdial:${PREFECT_PASSWORD:?set it in infra/.env}
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_UI_STATIC_DIRECTORY: /home/flipdial/prefect-ui
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:4200/api/health"]
      interval: 5s
      retries: 60

  mlflow:
    <<: *flipdial
    working_dir: /home/flipdial/mlflow # where it keeps its users
    command: >-
      mlflow server --app-name basic-auth --host 0.0.0.0 --port 5000 --artifacts-destination s3://flipdial/mlflow
      --allowed-hosts mlflow:5000,127.0.0.1:5000,localhost:5000
    environment:
      <<: *s3
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://flipdial:${POSTGRES_PASSWORD:?}@postgres/mlflow
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?set it in infra/.env}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SESSION_KEY:?set it in infra/.env}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    volumes: [mlflow:/home/flipdial/mlflow]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  ray-head:
    <<: *flipdial
    command: ray start --head --block --num-cpus=0 --ray-client-server-port=10001 --include-dashboard=false
    environment:
      <<: [*s3, *ray]
    ports: ["127.0.0.1:10001:10001"]
    shm_size: 1gb
    depends_on:
      bucket: {condition: service_completed_successfully}

  ray-worker:
    <<: *flipdial
    command: ray start --block --address=ray-head:6379 --num-cpus=${WORKER_CPUS:-2}
    environment:
      <<: [*s3, *ray]
    volumes: [downloads:/home/flipdial/.cache]
    shm_size: 2gb
    deploy: {replicas: 2}
    depends_on: [ray-head]

  deployments:
    <<: *flipdial
    command: flipdial deploy
    environment:
      <<: [*s3, *ray]
      FLIPDIAL_STORE: s3://flipdial/stages
      RAY_ADDRESS: ray://ray-head:10001
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: flipdial:${PREFECT_PASSWORD:?}
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: admin
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?}
    volumes: [runs:/home/flipdial/runs]
    depends_on:
      prefect: {condition: service_healthy}
      mlflow: {condition: service_started}
      ray-head: {condition: service_started}

volumes:
  postgres:
  s3:
  mlflow:
  downloads:
  runs:
