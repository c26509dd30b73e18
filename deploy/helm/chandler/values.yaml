# Names every object. Unset, the release's name does.
fullnameOverride: ""

# Chandler's image. A release's chart names its own; in a checkout, name yours (docs/install.md).
image:
  repository: ""
  # Unset, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Installs only the API, with no driver. A hub explains every Pending claim, and takes the rows of
# the drivers that report. Leave `driver` unset, and give Helm --skip-crds.
hub: false
# A hub takes these in place of `resources`. They allow 100Mi for 5,000 reporters, and the rest for
# its cache of the cluster's claims, volumes, pods and nodes.
hubResources:
  requests:
    cpu: 10m
    memory: 160Mi
  limits:
    memory: 512Mi

driver:
  # The name that the driver reports, such as ebs.csi.aws.com.
  name: ""
  # Where the driver listens. The chart mounts this path's folder in every container.
  socket: /csi/csi.sock
  # The driver's controller, as a Kubernetes container. Only `image` is required.
  container: {}
  # Also runs the snapshotter. The cluster needs the snapshot CRDs and the snapshot controller.
  snapshots: false
  # Has Chandler stand in for the livenessprobe sidecar on this port, usually 9808, and gives the
  # driver's container a liveness probe there unless it has one. The catch: while Chandler is down,
  # the kubelet may restart a healthy driver. 0 leaves it off.
  healthPort: 0
  # Runs the driver on every node as a DaemonSet, where Chandler provisions for that node alone.
  # Such a release always reports, since no instance could serve the API.
  perNode: false
  # With perNode, the node's folder that holds the socket, where the kubelet looks for it too.
  # Unset, /var/lib/kubelet/plugins/<name>.
  hostSocketDir: ""

# More containers, such as a health monitor. They get the socket's folder too.
extraContainers: []
# Volumes that these containers mount.
extraVolumes: []

# Not used with driver.perNode.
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
  # Puts this release's rows in `kubectl get capacity`, `provisions` and the rest. Unless it
  # reports, the release serves them itself and registers the APIService.
  enabled: true
  # Sends the rows to the hub or driver that serves the group. Only one release can serve it.
  report: false
  group: live.chandler.dev
  # The rest is for a release that serves.
  # Also takes other drivers' reports, and shows the claims and capacity of those that send none.
  # A hub always does.
  clusterWide: false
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
# with no capability. For a driver that runs as another user, name that user here. A hub opens no
# socket, so it runs as user 65532 in place of 0.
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
# Unset, a Deployment's replicas prefer different nodes.
affinity: {}
topologySpreadConstraints: []
