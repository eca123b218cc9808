# From 2 to 8 replicas, each on a node of 8 x H200, behind two ingresses. Not run on that hardware.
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
    model: zai-org/GLM-5.2-FP8
    served_model_name: glm-5.2
    default_chat_template_kwargs: {clear_thinking: false} # Otherwise each user turn misses the prefix cache.
    device: cuda
    kv_cache_dtype: fp8
    max_model_len: 262144 # Prefill's scratch is sized from this.
    api_key_file: /etc/braid/api-keys
    tensor_parallel_size: 8
    autoscaling: {target_kv_usage: 0.7}
  deployments: # Unlike args, these numbers change without restarting a replica.
  - {name: Ingress, num_replicas: 2}
  - name: Replica
    max_surge_percent: 25 # An update starts new replicas before it drains old ones. It needs spare GPUs.
    autoscaling_config:
      min_replicas: 2
      max_replicas: 8
      upscale_delay_s: 10
      policy: {policy_function: "braid.deployments:replicas_for_demand"} # Without it, Serve counts requests instead.
