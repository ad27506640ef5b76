# A Ray cluster whose GPU workers come and go with demand. It needs KubeRay 1.5.1 or newer, the image of
# infra/Dockerfile in your registry, and the secret flipdial-s3, as docs/cluster.md describes.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: flipdial
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token # KubeRay makes a random one, in the secret that is named after the cluster
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2 # it tells FlipDial how large the cluster can get
    idleTimeoutSeconds: 120
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"
    template:
      spec:
        restartPolicy: Never
        securityContext:
          runAsNonRoot: true
        containers:
          - name: ray-head
            image: flipdial
            envFrom:
              - secretRef: {name: flipdial-s3}
            ports:
              - {name: gcs, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: client, containerPort: 10001}
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: flipdial
              envFrom:
                - secretRef: {name: flipdial-s3}
              resources:
                requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
---
# Ray's token guards its own ports, but the ones that workers open to exchange gradients have no password.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: flipdial-workers
spec:
  podSelector:
    matchLabels: {ray.io/cluster: flipdial, ray.io/node-type: worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: flipdial}
