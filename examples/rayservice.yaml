# Untested: this has never been applied to a cluster. It needs KubeRay 1.6 or later, the image of examples/Dockerfile,
# a Secret `braid` with the entry `api-keys`, and a volume claim `models` that holds the checkpoint.
apiVersion: ray.io/v1
kind: RayService
metadata: {name: braid}
spec:
  serveConfigV2: |
    applications:
    - name: braid
      import_path: braid.deployments:build_app
      args:
        model: /models/GLM-5.2-FP8
        served_model_name: glm-5.2
        default_chat_template_kwargs: {clear_thinking: false} # Otherwise each user turn misses the prefix cache.
        device: cuda
        kv_cache_dtype: fp8
        max_model_len: 262144 # Prefill's scratch is sized from this.
        tensor_parallel_size: 8
        api_key_file: /etc/braid/api-keys
        autoscaling: {min_replicas: 1, max_replicas: 4}
      deployments:
      - {name: Replica, placement_group_strategy: STRICT_PACK}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token} # KubeRay makes the token and gives it to every pod. Without one, the head exits.
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
          - name: ray
            image: braid
            resources: {limits: {cpu: 8, memory: 32Gi}}
            env: &env
            - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
            - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
            volumeMounts: &mounts
            - {name: models, mountPath: /models, readOnly: true}
            - {name: keys, mountPath: /etc/braid, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
          - {name: models, persistentVolumeClaim: {claimName: models}}
          - {name: keys, secret: {secretName: braid}}
          - {name: shm, emptyDir: {medium: Memory}} # For Ray's object store and NCCL. The pod's memory limit bounds it.
    workerGroupSpecs:
    - groupName: h200
      minReplicas: 1
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
          - name: ray
            image: braid
            resources: {limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8}}
            securityContext: {capabilities: {add: [IPC_LOCK]}} # RDMA pins memory.
            env: *env
            volumeMounts: *mounts
          volumes: *volumes
