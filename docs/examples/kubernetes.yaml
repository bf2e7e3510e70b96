# radixlib serve in front of the Pods of its own namespace that have the label app=vllm.
apiVersion: v1
kind: ServiceAccount
metadata: {name: radixlib}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: radixlib}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: radixlib}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: radixlib}
subjects:
  - {kind: ServiceAccount, name: radixlib}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: radixlib}
spec:
  replicas: 1  # for more, add --sync
  selector:
    matchLabels: {app: radixlib}
  template:
    metadata:
      labels: {app: radixlib}
    spec:
      serviceAccountName: radixlib
      terminationGracePeriodSeconds: 200  # the pause below, and --shutdown-grace-period-secs
      containers:
        - name: radixlib
          image: radixlib:local  # from the Dockerfile beside this file
          command: [radixlib, serve]
          args:
            - --service-discovery
            - --selector=app=vllm
            - --service-discovery-port=8000
            - --host=0.0.0.0
            - --prometheus-host=0.0.0.0
          ports:
            - {name: http, containerPort: 30000}
            - {name: metrics, containerPort: 29000}
          # Not /health, which fails while there is no worker.
          startupProbe:
            httpGet: {path: /liveness, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /liveness, port: http}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
          # The Service sends requests for a moment after the Pod has begun to terminate.
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
---
apiVersion: v1
kind: Service
metadata: {name: radixlib}
spec:
  selector: {app: radixlib}
  ports:
    - {name: http, port: 80, targetPort: http}
