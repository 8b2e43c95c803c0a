# A standing farm, for KubeRay 1.6 or later. Set the image, then:
#   kubectl create secret generic farm-servers --from-env-file=FILE   # FARM_DATABASE, PGPASSWORD, MLFLOW_TRACKING_URI
#   kubectl apply -f cluster.yaml
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: farm
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token} # the operator makes a random token, and keeps it in a Secret
  enableInTreeAutoscaling: true
  autoscalerOptions: {idleTimeoutSeconds: 300}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: head
            image: &image registry.example.com/farm:latest # built from ../Dockerfile
            envFrom: [{secretRef: {name: farm-servers}}]
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    # A campaign brings up as many pods as it has work for, up to maxReplicas and its own max_slots.
    - groupName: avx512
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {resources: '"{\"avx512\": 1}"'} # what `hardware: avx512` asks the autoscaler for
      template:
        metadata: &worker
          labels: {app.kubernetes.io/name: farm-worker}
        spec:
          nodeSelector: {feature.node.kubernetes.io/cpu-cpuid.AVX512F: "true"} # from Node Feature Discovery
          affinity: &one-per-host # pods cannot see each other's device locks
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  namespaceSelector: {}
                  labelSelector:
                    matchLabels: {app.kubernetes.io/name: farm-worker}
          containers:
            - name: worker
              image: *image
              env:
                - {name: FARM_HARDWARE, value: avx512}
                - &host-name # records name the machine, which outlives its pods
                  name: FARM_NODE
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
              resources:
                limits: {cpu: "8", memory: 16Gi} # whole CPUs, so that the static CPU manager reserves them
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        metadata: *worker
        spec:
          affinity: *one-per-host
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: worker
              image: *image
              env:
                - {name: FARM_HARDWARE, value: cuda}
                - *host-name
              resources:
                limits: {cpu: "12", memory: 48Gi, nvidia.com/gpu: "1"} # builds use the CPUs
