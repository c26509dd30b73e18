# A driver's controller with the habits of real ones: arguments in `command` and in variables,
# one socket under two paths, a port name used twice, and roles that lack a verb.
apiVersion: apps/v1
kind: Deployment
metadata: {name: disk-controller, namespace: storage}
spec:
  selector:
    matchLabels: {app: disk-controller}
  template:
    metadata:
      labels: {app: disk-controller}
    spec:
      serviceAccountName: disk
      volumes:
        - {name: socket, emptyDir: {}}
      containers:
        - name: driver
          image: example.test/disk-driver:1
          volumeMounts:
            - {name: socket, mountPath: /csi}
        - name: resizer
          image: example.test/all-sidecars:1
          command: [/csi-resizer, -csi-address, /run/disk/csi.sock]
          args: [-leader-election, -timeout=2m, -workers=20, -resync-period=1h, "-http-endpoint=:9001"]
          env:
          ports:
            - {name: metrics, containerPort: 9001}
          volumeMounts:
            - {name: socket, mountPath: /run/disk}
        - name: provisioner
          image: example.test/csi-provisioner:v6
          args:
            - --csi-address=$(ADDRESS)
            - --leader-election=true
            - --timeout=1m
            - --feature-gates=Topology=true
            - --http-endpoint=$(POD_IP):9000
          env:
            - name: ADDRESS
              value: unix:///csi/csi.sock
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: metrics, containerPort: 9000}
          resources:
            limits: {cpu: 1}
          volumeMounts:
            - {name: socket, mountPath: /csi/}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: disk}
rules:
  - apiGroups: [""]
    resources: [persistentvolumes, persistentvolumeclaims, persistentvolumeclaims/status, events]
    verbs: ["*"]
  - apiGroups: ["", storage.k8s.io]
    resources: [nodes, csinodes, storageclasses]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: disk}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: disk}
subjects:
  - {kind: ServiceAccount, name: disk, namespace: storage}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: disk, namespace: storage}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: disk, namespace: storage}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: disk}
subjects:
  - {kind: ServiceAccount, name: disk, namespace: storage}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: disk, namespace: storage}
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: disk.example.test}
spec: {}
