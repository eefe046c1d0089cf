applications:
  - name: headrace
    import_path: headrace.cluster.application:build
    route_prefix: /
    args:
      model: Qwen/Qwen2-7B-Instruct
      data_parallel_size: 4
      device: cuda
      max_model_len: 8192
