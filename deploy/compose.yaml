# A farm on one machine.  ./make-secrets.sh && docker compose up --build --detach
# Ports are published on loopback. FARM_BIND names another address; MLflow has no login, so choose a private one.
# FARM_HOST is the name by which browsers reach this machine, if that is not FARM_BIND.
name: farm

x-farm: &farm
  image: farm
  pull_policy: never # the image is the one that `head` builds
  init: true
  restart: unless-stopped

x-ray-token: &ray-token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run make-secrets.sh}

x-worker: &worker
  <<: *farm
  command:
    - sh
    - -c
    - exec ray start --block --address=head:6379 --node-ip-address="$$(hostname -i)"
  shm_size: 2gb
  volumes: [locks:/srv/locks] # containers on one host share its cores, and must take turns to time
  depends_on:
    head: {condition: service_healthy}

services:
  head:
    <<: *farm
    build: {context: .., dockerfile: deploy/Dockerfile}
    command:
      - sh
      - -c
      - >-
        exec ray start --block --head --port=6379 --node-ip-address="$$(hostname -i)"
        --dashboard-host=0.0.0.0 --num-cpus=0 --num-gpus=0
    environment:
      <<: *ray-token
      FARM_DATABASE: postgresql://farm@postgres/farm
      PGPASSWORD: ${FARM_PASSWORD:?run make-secrets.sh}
      MLFLOW_TRACKING_URI: http://mlflow:5000
    shm_size: 2gb
    volumes: [spool:/srv/farm] # records wait here while PostgreSQL is down
    ports: ["${FARM_BIND:-127.0.0.1}:8265:8265"]
    healthcheck:
      test: [CMD, ray, health-check, --address=head:6379]
      interval: 30s
      start_period: 2m
    depends_on:
      postgres: {condition: service_healthy}
      mlflow: {condition: service_started}

  worker:
    <<: *worker
    environment:
      <<: *ray-token
      FARM_LOCKS: /srv/locks

  gpu-worker: # docker compose --profile gpu up
    <<: *worker
    profiles: [gpu]
    environment:
      <<: *ray-token
      FARM_LOCKS: /srv/locks
      FARM_HARDWARE: cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make-secrets.sh}
      FARM_PASSWORD: ${FARM_PASSWORD:?run make-secrets.sh}
      FARM_READER_PASSWORD: ${FARM_READER_PASSWORD:?run make-secrets.sh}
      MLFLOW_PASSWORD: ${MLFLOW_PASSWORD:?run make-secrets.sh}
    volumes:
      - database:/var/lib/postgresql/data
      - ./roles.sql:/docker-entrypoint-initdb.d/roles.sql:ro
    ports: ["${FARM_BIND:-127.0.0.1}:5432:5432"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres] # TCP opens only once the roles are made
      interval: 10s
      start_period: 1m

  mlflow:
    <<: *farm
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=1
      - --backend-store-uri=postgresql+psycopg://mlflow@postgres/mlflow
      - --artifacts-destination=/srv/mlflow
    environment:
      PGPASSWORD: ${MLFLOW_PASSWORD:?run make-secrets.sh}
      # MLflow refuses requests for any other host name, and searches from a page at any other address.
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:5000,${FARM_BIND:-127.0.0.1}:5000,${FARM_HOST:-localhost}:5000
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: http://${FARM_BIND:-127.0.0.1}:5000,http://${FARM_HOST:-localhost}:5000
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    volumes: [artifacts:/srv/mlflow]
    ports: ["${FARM_BIND:-127.0.0.1}:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}

volumes:
  artifacts:
  database:
  locks:
  spool:
