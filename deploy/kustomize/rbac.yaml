# Only what the sidecars' own roles may lack.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: chandler:GROUP
  labels: {app.kubernetes.io/name: chandler, app.kubernetes.io/component: controller}
rules:
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1alpha1.GROUP]
    verbs: [get, patch, delete]
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [NAMESPACE]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [get, list, watch]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, volumeattributesclasses]
    verbs: [get, list, watch]
  # With --cluster-wide, to explain the claims and show the capacity of drivers that do not report.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes, nodes, events]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, csistoragecapacities]
    verbs: [list, watch]
  # The snapshotter asks whether a deleted group content still has an owner.
  - apiGroups: [groupsnapshot.storage.k8s.io]
    resources: [volumegroupsnapshots]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: chandler:GROUP
  namespace: NAMESPACE
  labels: {app.kubernetes.io/name: chandler, app.kubernetes.io/component: controller}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [SERVICE-tls]
    verbs: [get, update]
  # The API has a Lease of its own, even where the sidecars had none.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update]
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
  name: chandler:GROUP
  labels: {app.kubernetes.io/name: chandler, app.kubernetes.io/component: binding}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "chandler:GROUP"}
subjects:
  - {kind: ServiceAccount, name: ACCOUNT, namespace: NAMESPACE}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: chandler:GROUP
  namespace: NAMESPACE
  labels: {app.kubernetes.io/name: chandler, app.kubernetes.io/component: binding}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "chandler:GROUP"}
subjects:
  - {kind: ServiceAccount, name: ACCOUNT, namespace: NAMESPACE}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: chandler:GROUP:view
  labels:
    app.kubernetes.io/name: chandler
    app.kubernetes.io/component: view
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [GROUP]
    resources: [csistoragecapacities, provisions, snapshotoperations, storagecontrollers, storagepools, topologysegments, volumeoperations, workqueues]
    verbs: [get, list, watch]
