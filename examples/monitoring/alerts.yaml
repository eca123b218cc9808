# Prometheus rules, for a job that scrapes /metrics on the API port.
groups:
- name: braid
  rules:
  - alert: BraidHasNoReplica
    expr: absent(vllm:num_requests_running)
    for: 5m
    annotations: {summary: "No replica reports. Drop this rule if min_replicas is 0."}
  - alert: BraidQueueIsLong
    expr: histogram_quantile(0.9, sum by (model_name, le) (rate(vllm:request_queue_time_seconds_bucket[5m]))) > 10
    for: 10m
    annotations: {summary: "One request in ten waits over 10 s. Raise max_replicas."}
  - alert: BraidPreempts
    expr: sum by (model_name) (rate(vllm:num_preemptions_total[5m])) > 0.1
    for: 10m
    annotations: {summary: "The KV cache is too small for the load. Add replicas or raise decode_context_parallel_size."}
  - alert: BraidReplicasChurn
    expr: count(last_over_time(vllm:cache_config_info[30m]) unless vllm:cache_config_info) >= 3
    annotations: {summary: "Three replicas left in 30 minutes. If no update or scaling explains it, read their logs."}
  - alert: BraidGpuIsThrottled
    expr: avg_over_time(braid:gpu_throttled{reason!="power"}[5m]) > 0.5
    annotations: {summary: "Card {{ $labels.gpu }} is too hot or short of power, and slows every rank of its replica."}
