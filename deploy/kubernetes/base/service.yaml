apiVersion: v1
kind: Service
metadata:
  name: tritok
  labels:
    app.kubernetes.io/name: tritok
spec:
  selector:
    app.kubernetes.io/name: tritok
  ports:
    - name: http
      port: 8000
      targetPort: http
      appProtocol: http
    - name: grpc
      port: 8001
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
    - name: openai
      port: 9000
      targetPort: openai
      appProtocol: http
