# Every right that Chandler uses. The end-to-end tests run each form of it under its share of these.
#
# With the API on, also bind the built-in Role `extension-apiserver-authentication-reader`
# in kube-system to Chandler's service account. Chandler's own certificates and
# --unregister-with-namespace take rights on named objects, which ../kustomize/rbac.yaml has.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: chandler
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, update]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, csidrivers, volumeattributesclasses]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list, watch, patch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments/status]
    verbs: [patch]
  # Restores from snapshots, and sources in other namespaces.
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get, list, watch, update]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents]
    verbs: [get, list, watch]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [referencegrants]
    verbs: [get, list, watch]
  # The API asks the cluster who a caller is and what they may read.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
# In Chandler's own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: chandler
rules:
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
  - apiGroups: [storage.k8s.io]
    resources: [csistoragecapacities]
    verbs: [get, list, watch, create, update, patch, delete]
  # To find the owner of the capacity objects.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
---
# Only for drivers whose classes or volumes name secrets.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: chandler-secrets
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
---
# For the snapshotter, on top of the first two.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: chandler-snapshotter
rules:
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    verbs: [list, watch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents, volumesnapshotcontents/status]
    verbs: [patch]
  - apiGroups: [groupsnapshot.storage.k8s.io]
    resources: [volumegroupsnapshotclasses, volumegroupsnapshotcontents]
    verbs: [list, watch]
  - apiGroups: [groupsnapshot.storage.k8s.io]
    resources: [volumegroupsnapshots, volumegroupsnapshotcontents]
    verbs: [get]
  - apiGroups: [groupsnapshot.storage.k8s.io]
    resources: [volumegroupsnapshotcontents, volumegroupsnapshotcontents/status]
    verbs: [patch]
---
# For --cluster-wide, and for a hub, which needs no other ClusterRole.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: chandler-cluster-wide
rules:
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes, pods, nodes, events]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csidrivers, csinodes, csistoragecapacities]
    verbs: [list, watch]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
# For a hub, in its own namespace, in place of the Role above.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: chandler-hub
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update]
---
# For --report on a central instance. Put in the driver's name, and the group if it is another.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: chandler-report
rules:
  - apiGroups: [live.chandler.dev]
    resources: [storagecontrollers/report]
    resourceNames: [disk.example.com]
    verbs: [create, watch]
---
# For --report with --node-deployment. Never give such an account the role above: with it, any
# node's pod could speak for the whole driver.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: chandler-node-report
rules:
  - apiGroups: [live.chandler.dev]
    resources: [storagecontrollers/nodereport]
    resourceNames: [local.example.com]
    verbs: [create, watch]
