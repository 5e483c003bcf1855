global:
  scrape_interval: 15s

scrape_configs:
  - job_name: preheat
    authorization:
      credentials_file: /run/secrets/metrics-key
    static_configs:
      - targets: ["preheat:8000"]
