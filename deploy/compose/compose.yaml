# A fleet on one x86-64 Linux machine. docs/install.md says how to start it.
name: aenv

x-s3-login: &s3-login
  AWS_ACCESS_KEY_ID: aenv
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it to random text}

x-fleet: &fleet
  <<: *s3-login
  AWS_REGION: us-east-1
  AENV_STORE: s3://aenv/store
  AENV_S3_ENDPOINT: http://s3:8333
  AENV_CLUSTER_SECRET: ${AENV_CLUSTER_SECRET:?set it to the output of openssl rand -hex 32}
  TEMPORAL_ADDRESS: temporal:7233
  TEMPORAL_NAMESPACE: aenv

x-aenv: &aenv
  image: aenv:0.2.0
  pull_policy: never
  restart: unless-stopped
  depends_on:
    temporal: { condition: service_healthy }
    bucket: { condition: service_completed_successfully }

# A worker's machines end with its container: drain it before a restart.
x-worker: &worker
  <<: *aenv
  command: [worker]
  privileged: true
  # With cgroup v2, a container's own cgroup can set no limits for children.
  cgroup: host
  environment:
    <<: *fleet
    AENV_CGROUP_PARENT: /aenv
    AENV_VOLUMES_DIR: /srv/volumes
  stop_grace_period: 1m

services:
  postgres:
    image: postgres:16
    restart: unless-stopped
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to random text}
    volumes: ['postgres:/var/lib/postgresql/data']
    healthcheck:
      # Over TCP, because the server that makes the database at the first start listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=temporal]
      interval: 2s
      retries: 60

  schema:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [sh, /temporal-schema.sh]
    environment:
      SQL_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ['./temporal-schema.sh:/temporal-schema.sh:ro']
    depends_on:
      postgres: { condition: service_healthy }

  temporal:
    image: temporalio/server:1.31.0
    restart: unless-stopped
    environment:
      DB: postgres12
      DB_PORT: '5432'
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${POSTGRES_PASSWORD}
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/aenv.json
    volumes: ['./temporal-tuning.json:/etc/temporal/aenv.json:ro']
    depends_on:
      schema: { condition: service_completed_successfully }
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, '7233']
      interval: 2s
      retries: 90

  temporal-ui:
    image: temporalio/ui:2.49.1
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_DEFAULT_NAMESPACE: aenv
    # It has no login, and controls every sandbox.
    ports: ['127.0.0.1:8233:8080']
    depends_on:
      temporal: { condition: service_healthy }

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    entrypoint: [weed, server, -s3]
    command:
      - -dir=/data
      - -ip=s3
      - -ip.bind=0.0.0.0
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
    environment: *s3-login
    volumes: ['s3:/data']

  bucket:
    image: aenv:0.2.0
    build: { context: ../.., dockerfile: deploy/Dockerfile }
    pull_policy: build
    entrypoint: [sh, /create-bucket.sh, 'http://s3:8333/aenv']
    environment: *s3-login
    volumes: ['./create-bucket.sh:/create-bucket.sh:ro']
    depends_on: [s3]

  api:
    <<: *aenv
    command: [api]
    user: node
    environment:
      <<: *fleet
      AENV_API_KEY: ${AENV_API_KEY:?set it to e2b_ and the output of openssl rand -hex 20}
      AENV_DATABASE_URL: postgres://temporal@postgres/aenv
      PGPASSWORD: ${POSTGRES_PASSWORD}
      AENV_HOME: /home/node/aenv
      AENV_TEMPORAL_UI_URL: http://127.0.0.1:8233
      AENV_BIND: 0.0.0.0
      # The port is published on loopback alone. For more, set AENV_TLS_CERT and AENV_TLS_KEY instead.
      AENV_ALLOW_PLAIN_HTTP: 'true'
    ports: ['127.0.0.1:8000:8000']

  # No replicas: a host's name and its snapshots belong to its home, so each worker has a volume of its own.
  worker-1:
    <<: *worker
    hostname: worker-1
    volumes:
      ['worker-1:/var/lib/aenv', 'cache:/var/cache/aenv', 'volumes:/srv/volumes', '/dev:/dev', '/run/udev:/run/udev']

  worker-2:
    <<: *worker
    hostname: worker-2
    volumes:
      ['worker-2:/var/lib/aenv', 'cache:/var/cache/aenv', 'volumes:/srv/volumes', '/dev:/dev', '/run/udev:/run/udev']

volumes:
  postgres:
  s3:
  cache:
  volumes:
  worker-1:
  worker-2:
