# `rdmatrace serve` on every node. No image is published: build one that has rdmatrace on its PATH, and name it below.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rdmatrace
  labels: { app.kubernetes.io/name: rdmatrace }
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: rdmatrace }
  template:
    metadata:
      labels: { app.kubernetes.io/name: rdmatrace }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9879" }
    spec:
      # The kernel names a QP's owner by its pid on the host.
      hostPID: true
      # RDMA devices are listed in the host's network namespace.
      hostNetwork: true
      automountServiceAccountToken: false
      nodeSelector: { kubernetes.io/os: linux, kubernetes.io/arch: amd64 }
      tolerations: [{ operator: Exists }]
      containers:
        - name: rdmatrace
          image: localhost/rdmatrace:0.1.0
          command: [rdmatrace, serve, --listen, "$(NODE_IP):9879"]
          env:
            - name: NODE_IP
              valueFrom: { fieldRef: { fieldPath: status.hostIP } }
          ports: [{ name: metrics, containerPort: 9879 }]
          readinessProbe:
            httpGet: { path: /, port: metrics }
          resources:
            requests: { cpu: 50m, memory: 128Mi }
          # For the kprobes on the connection manager, and to read other processes' /proc.
          securityContext: { privileged: true, readOnlyRootFilesystem: true }
