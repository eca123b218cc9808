# A GLM-5.2 pruned to 504B, with NVFP4 experts, on 4 x H200: room for ten agents of 140k tokens. Not run on 4 GPUs.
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
    model: 0xSero/GLM-5.2-504B
    served_model_name: glm-5.2
    default_chat_template_kwargs: {clear_thinking: false} # Otherwise each user turn misses the prefix cache.
    device: cuda
    kv_cache_dtype: fp8
    api_key_file: /etc/braid/api-keys
    tensor_parallel_size: 4
    decode_context_parallel_size: 4
    max_model_len: 163840
