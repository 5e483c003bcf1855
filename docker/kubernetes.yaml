# Two replicas on one PostgreSQL. Build and push the image, put its name below, and first make the secret:
#   kubectl create secret generic preheat --from-literal=PREHEAT_DATABASE_URL=... --from-literal=PREHEAT_API_KEY=...
apiVersion: v1
kind: Service
metadata:
  name: preheat
spec:
  selector: { app: preheat }
  ports: [{ name: http, port: 8000, targetPort: http }]
  sessionAffinity: ClientIP # a client's turns then find their KV
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: preheat
spec:
  replicas: 2
  serviceName: preheat
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: preheat }
  template:
    metadata:
      labels: { app: preheat }
    spec:
      enableServiceLinks: false # or the Service would set PREHEAT_PORT to a URL
      terminationGracePeriodSeconds: 90 # --drain-seconds, and then the cache's last writes
      securityContext: { runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: preheat
          image: registry.example.com/preheat:cuda
          args: [serve, Qwen/Qwen3-8B]
          envFrom: [{ secretRef: { name: preheat } }]
          ports: [{ name: http, containerPort: 8000 }]
          resources:
            requests: { cpu: "4" }
            limits: { nvidia.com/gpu: 1, memory: 64Gi }
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
          volumeMounts:
            - { name: storage, mountPath: /models, subPath: models }
            - { name: storage, mountPath: /data, subPath: data }
  volumeClaimTemplates:
    - metadata: { name: storage }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 100Gi } }
