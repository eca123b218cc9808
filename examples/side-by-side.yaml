# Two settings of one small model, to compare: http://127.0.0.1:8000/a and /b. On GPUs each takes one of its own.
proxy_location: HeadOnly
http_options: {host: 127.0.0.1, port: 8000}
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_LOG_TO_STDERR: "1"
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "0" # Stop at once. Behind a load balancer, keep Serve's 30 s.
applications:
- name: a
  route_prefix: /a
  import_path: braid.deployments:build_app
  args:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
- name: b
  route_prefix: /b
  import_path: braid.deployments:build_app
  args:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    kv_cache_dtype: fp8
