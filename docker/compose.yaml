# The daemon and two clients. They share the runtime folder and nothing else: no network, and no pid or
# ipc namespace. Without a GPU, remove `deploy`.
#
#   docker compose -f docker/compose.yaml up --build

x-common: &common
  image: bufsrv
  pull_policy: never
  network_mode: none
  cap_drop: [ALL]
  volumes: ["runtime:/run/bufsrv"]
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

x-client: &client
  <<: *common
  healthcheck: { disable: true }
  depends_on:
    daemon: { condition: service_healthy }

services:
  daemon:
    <<: *common
    build: { context: .., dockerfile: docker/Dockerfile }
    restart: unless-stopped
    ulimits: { nofile: 65536 }
  producer:
    <<: *client
    command: [python, /opt/bufsrv/clients.py, produce]
  consumer:
    <<: *client
    command: [python, /opt/bufsrv/clients.py, consume]

volumes:
  runtime:
