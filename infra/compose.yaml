# stepsift for a team. docs/flow.md has the steps.
name: stepsift

x-stepsift: &stepsift
  build:
    context: ..
    dockerfile: infra/Dockerfile
    args:
      UID: ${WORK_UID:-1000}
  init: true
  restart: unless-stopped

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?Set it in infra/.env}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?Set it in infra/.env}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-healthcheck: &healthcheck
  interval: 5s
  retries: 60

services:
  postgres:
    image: postgres:15-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: stepsift
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in infra/.env}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      <<: *healthcheck
      test: [CMD, pg_isready, --host=127.0.0.1, --username=stepsift]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 port asks for keys, so SeaweedFS's other ports stay inside the container.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -master.port=9333
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.port=8080
      - -volume.max=0
      - -filer.port=8888
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment: *s3-keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  buckets:
    <<: *stepsift
    restart: on-failure
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        for name in {"dvc", "mlflow"} - {bucket["Name"] for bucket in s3.list_buckets().get("Buckets", [])}:
            s3.create_bucket(Bucket=name)
    environment: *s3-client
    depends_on:
      s3: {condition: service_healthy}

  prefect:
    <<: *stepsift
    command: [prefect, server, start, --host=0.0.0.0, --port=4200]
    environment:
      # The password goes apart from the URL, which can show up in logs.
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://stepsift@postgres:5432/prefect
      PGPASSWORD: ${POSTGRES_PASSWORD:?Set it in infra/.env}
      PREFECT_SERVER_API_AUTH_STRING: stepsift:${PREFECT_PASSWORD:?Set it in infra/.env}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/stepsift/pages
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/health').raise_for_status()"]

  mlflow:
    <<: *stepsift
    command: [mlflow, server, --host=0.0.0.0, --port=5000, --workers=1]
    environment:
      <<: *s3-client
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://stepsift@postgres:5432/mlflow
      PGPASSWORD: ${POSTGRES_PASSWORD:?Set it in infra/.env}
      MLFLOW_ARTIFACTS_DESTINATION: s3://mlflow
      # MLflow refuses other Host headers, and POST requests from other origins. An SSH tunnel may use any port.
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:*,127.0.0.1:*,${MLFLOW_PROXY_HOST:-localhost}
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: https://${MLFLOW_PROXY_HOST:-localhost}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      buckets: {condition: service_completed_successfully}
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:5000/health').raise_for_status()"]

  worker:
    <<: *stepsift
    command: [stepsift, schedule, /work/ws, --cron, "${REFRESH_CRON:-0 6 * * 1}"]
    working_dir: /work
    environment:
      <<: *s3-client
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: stepsift:${PREFECT_PASSWORD:?Set it in infra/.env}
      MLFLOW_TRACKING_URI: http://mlflow:5000
      HF_HOME: /work/.huggingface
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: ["${WORK_FOLDER:?Set it in infra/.env}:/work"]
    shm_size: 2gb
    depends_on:
      prefect: {condition: service_healthy}
      mlflow: {condition: service_healthy}

volumes:
  postgres:
  s3:
