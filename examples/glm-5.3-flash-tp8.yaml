# GLM-5.3-Flash on 8 x H100. Not run on several GPUs, or with real weights.
http_options: {host: 0.0.0.0, port: 8000}
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_LOG_TO_STDERR: "1"
applications:
- name: braid
  import_path: braid.deployments:build_app
  args:
    model: zai-org/GLM-5.3-Flash
    served_model_name: glm-5.3-flash
    device: cuda
    kv_cache_dtype: fp8
    max_model_len: 262144 # Prefill's scratch is sized from this.
    api_key_file: /etc/braid/api-keys
    tensor_parallel_size: 8
