apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tritok
  labels:
    app.kubernetes.io/name: tritok
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: tritok
