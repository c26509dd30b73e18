# Names every object. Unset, the release's name does.
fullnameOverride: ""

# Chandler's image. None is published: build and push your own (docs/install.md).
image:
  repository: ""
  # Unset, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

driver:
  # The name that the driver reports, such as ebs.csi.aws.com.
  name: ""
  # Where the driver listens. The chart mounts this path's folder in every container.
  socket: /csi/csi.sock
  # The driver's controller, as a Kubernetes container. Only `image` is required.
  container: {}

# More containers, such as a snapshotter. They get the socket's folder too.
extraContainers: []
# Volumes that these containers mount.
extraVolumes: []

replicas: 2

# More flags and variables for Chandler (docs/flags.md).
extraArgs: []
extraEnv: []

log:
  # text or json.
  format: text
  # 4 adds debug lines, 6 trace lines.
  level: 0

capacity:
  # Publishes CSIStorageCapacity objects. The scheduler reads them if the driver's CSIDriver
  # has storageCapacity: true.
  enabled: false

api:
  # Serves `kubectl get capacity`, `provisions` and the rest, and registers the APIService.
  enabled: true
  # Each driver in a cluster needs a group of its own.
  group: live.chandler.dev
  port: 8443
  # Users who may call the scheduler extender, such as system:kube-scheduler.
  extenderUsers: []
  tls:
    # managed: Chandler keeps its own CA and certificate in a Secret.
    # certManager: cert-manager issues the certificate and injects the CA.
    # secret: you supply both.
    mode: managed
    # certManager: an issuer that fills in ca.crt. Unset, the chart makes a private CA.
    issuerRef: {}
    # secret: a kubernetes.io/tls Secret for <name>.<namespace>.svc, and its CA in PEM.
    secretName: ""
    caBundle: ""

metrics:
  # Plain HTTP, for metrics and the probes.
  port: 8080
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}

rbac:
  # Lets Chandler read Secrets, which it must if classes or volumes name any.
  secrets: false
  # Lets the built-in view, edit and admin roles read the served kinds.
  aggregateToView: true
  # More cluster-wide rules for the pod, such as those that the driver needs.
  extraRules: []

serviceAccount:
  annotations: {}

uninstall:
  # How long `helm uninstall` waits for open journal entries before it refuses. Empty skips that.
  waitForJournal: 1m

# Enough for some 7,000 volumes on 1,000 nodes. docs/performance.md has the sums.
resources:
  requests:
    cpu: 10m
    memory: 64Mi

# A driver that runs as root makes a socket that only user 0 may open. Being that user is enough,
# with no capability. For a driver that runs as another user, name that user here.
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault

podSecurityContext: {}
podAnnotations: {}
podLabels: {}
# system-cluster-critical suits it, but some clusters allow that class only in kube-system.
priorityClassName: ""
hostNetwork: false
terminationGracePeriodSeconds: 30
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
# Unset, the replicas prefer different nodes.
affinity: {}
topologySpreadConstraints: []
