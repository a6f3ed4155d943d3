apiVersion: apps/v1
kind: Deployment
metadata:
  name: tritok
  labels:
    app.kubernetes.io/name: tritok
spec:
  # No `replicas`: the autoscaler owns that number.
  selector:
    matchLabels:
      app.kubernetes.io/name: tritok
  # An old pod gives up its GPU before a new one asks for it. With a GPU to spare, swap the two numbers.
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  progressDeadlineSeconds: 3600
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tritok
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      automountServiceAccountToken: false
      # A Service named tritok-http would otherwise set TRITOK_HTTP_PORT.
      enableServiceLinks: false
      # The preStop pause, 30 seconds for running streams, and time to unload.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      initContainers:
        - name: guard
          image: tritok
          args: [check]
          # `kubectl describe pod` then shows the findings.
          terminationMessagePolicy: FallbackToLogsOnError
          envFrom:
            - configMapRef:
                name: tritok
            - secretRef:
                name: tritok
                optional: true
          # The guard counts the GPUs. They pass on to the server, so this reserves no more.
          resources:
            requests:
              cpu: "1"
              memory: 1Gi
            limits:
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /cache
      containers:
        - name: server
          image: tritok
          args: [serve]
          terminationMessagePolicy: FallbackToLogsOnError
          envFrom:
            - configMapRef:
                name: tritok
            # TRITOK_API_KEY and HF_TOKEN.
            - secretRef:
                name: tritok
                optional: true
          ports:
            - name: http
              containerPort: 8000
            - name: grpc
              containerPort: 8001
            - name: metrics
              containerPort: 8002
            - name: openai
              containerPort: 9000
          resources:
            requests:
              cpu: "4"
              memory: 16Gi
            limits:
              nvidia.com/gpu: 1
          # Triton's own /v2/health routes stay green when a Python model hangs, so every probe tokenises.
          startupProbe:
            exec:
              command: [tritok-entrypoint, health, --generate, --timeout=60]
            periodSeconds: 10
            timeoutSeconds: 90
            failureThreshold: 180
          readinessProbe:
            exec:
              command: [tritok-entrypoint, health, --timeout=5]
            periodSeconds: 10
            timeoutSeconds: 20
            failureThreshold: 3
          # Its token waits in the engine's queue. So it is patient: a pod is dead after ten minutes without one.
          livenessProbe:
            exec:
              command: [tritok-entrypoint, health, --generate, --timeout=120]
            periodSeconds: 120
            timeoutSeconds: 130
            failureThreshold: 5
          # Keeps serving until the Service has stopped sending requests.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /cache
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: cache
          emptyDir: {}
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: 2Gi
