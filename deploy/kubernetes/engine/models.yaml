apiVersion: apps/v1
kind: Deployment
metadata:
  name: tritok
spec:
  template:
    spec:
      # Both containers need one GPU for each of the engine's ranks.
      initContainers:
        - name: guard
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - name: models
              mountPath: /models
              readOnly: true
      containers:
        - name: server
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - name: models
              mountPath: /models
              readOnly: true
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: tritok-models
            readOnly: true
