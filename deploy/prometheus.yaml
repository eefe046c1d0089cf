scrape_configs:
  - job_name: headrace
    scrape_interval: 15s
    authorization:
      credentials_file: headrace.key # the key of a tenant with `operator: true`, in a file beside this one
    static_configs:
      - targets: ["127.0.0.1:8000"]
