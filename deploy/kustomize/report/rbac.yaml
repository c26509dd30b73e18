# Only what the sidecars' own roles may lack. Many drivers report to one group, and one driver may
# have a central account and a per-node one, so the names hold both the driver and the account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: chandler:report:DRIVER:ACCOUNT
  labels: {app.kubernetes.io/name: chandler, app.kubernetes.io/component: report-role}
rules:
  - apiGroups: [GROUP]
    resources: [storagecontrollers/report]
    resourceNames: [DRIVER]
    verbs: [create, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, volumeattributesclasses]
    verbs: [get, list, watch]
  # The snapshotter asks whether a deleted group content still has an owner.
  - apiGroups: [groupsnapshot.storage.k8s.io]
    resources: [volumegroupsnapshots]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: chandler:report:DRIVER:ACCOUNT
  namespace: NAMESPACE
  labels: {app.kubernetes.io/name: chandler, app.kubernetes.io/component: report-role}
rules:
  - apiGroups: [chandler.dev]
    resources: [provisionjournals]
    verbs: [get, list, watch, create, update, patch, delete]
  # Only this namespace, whose UID tells the journal from a copy restored from another cluster.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: chandler:report:DRIVER:ACCOUNT
  labels: {app.kubernetes.io/name: chandler, app.kubernetes.io/component: report-binding}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "chandler:report:DRIVER:ACCOUNT"}
subjects:
  - {kind: ServiceAccount, name: ACCOUNT, namespace: NAMESPACE}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: chandler:report:DRIVER:ACCOUNT
  namespace: NAMESPACE
  labels: {app.kubernetes.io/name: chandler, app.kubernetes.io/component: report-binding}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "chandler:report:DRIVER:ACCOUNT"}
subjects:
  - {kind: ServiceAccount, name: ACCOUNT, namespace: NAMESPACE}
