# Two replicas on one store, behind nginx: OPSERVE_API_KEY=... docker compose -f deploy/compose.yaml up
x-replica: &replica
  build: ..
  read_only: true
  mem_limit: 4g # the server fits its own limits inside this
  stop_grace_period: 95s
  environment:
    OPSERVE_API_KEY: ${OPSERVE_API_KEY:?choose a key}
  volumes:
    - data:/data
    - ../examples/plugins:/plugins:ro

services:
  first: *replica
  second: *replica
  proxy:
    image: nginx:1.28-alpine
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    depends_on:
      first: { condition: service_healthy }
      second: { condition: service_healthy }

volumes:
  data:
