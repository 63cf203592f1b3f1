# The loadflow worker, for jobs of up to an hour. Its bindings.yaml should set, under `consumer`:
#   {isolation: process, shutdown-timeout: 3600000, ack-timeout: 4000000}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: loadflow-worker
spec:
  replicas: 2
  selector:
    matchLabels: {app: loadflow-worker}
  template:
    metadata:
      labels: {app: loadflow-worker}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      terminationGracePeriodSeconds: 3630  # A little more than shutdown-timeout.
      containers:
        - name: worker
          image: loadflow-worker:1.0
          command: [binder, run, examples.loadflow.worker, --http, "0.0.0.0:8080", --log-format, json]
          env:
            - name: BINDER_BROKER
              valueFrom:
                secretKeyRef: {name: rabbitmq, key: url}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            timeoutSeconds: 5
