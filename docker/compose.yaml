# docker compose -f docker/compose.yaml up preheat         on the CPU
# docker compose -f docker/compose.yaml up preheat-cuda    on an NVIDIA GPU
name: preheat

x-server: &server
  ports:
    - "127.0.0.1:8000:8000"
  environment:
    PREHEAT_MODEL: ${PREHEAT_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    PREHEAT_API_KEY: ${PREHEAT_API_KEY:-} # if empty, the first start makes a key and prints it
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - models:/models
    - data:/data
  restart: unless-stopped
  stop_grace_period: 90s # --drain-seconds, and then the cache's last writes

services:
  preheat:
    <<: *server
    build: { context: .., target: cpu }

  preheat-cuda:
    <<: *server
    build: { context: .., target: cuda }
    profiles: [cuda]
    networks: { default: { aliases: [preheat] } } # the name that Prometheus scrapes
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

volumes:
  models:
  data:
