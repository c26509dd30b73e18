{{- $api := .Values.api }}
{{- $hub := .Values.hub }}
{{- $perNode := .Values.driver.perNode }}
{{- $serves := eq (include "chandler.api" .) "serve" }}
{{- $managed := and $serves (eq $api.tls.mode "managed") -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "chandler.metadata" (list . "") | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "chandler.clusterMetadata" (list . "") | nindent 2 }}
rules:
  {{- if not $hub }}
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, update]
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
    verbs: [get, list, watch]
  {{- if not $perNode }}
  # For the attacher and the resizer, which a per-node instance does not run.
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments, volumeattachments/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  {{- end }}
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get, list, watch, update]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents]
    verbs: [get, list, watch]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [referencegrants]
    verbs: [get, list, watch]
  {{- end }}
  {{- if .Values.driver.snapshots }}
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
  {{- end }}
  {{- if .Values.rbac.secrets }}
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  {{- end }}
  {{- if eq (include "chandler.api" .) "report" }}
  # With `report` a node's pod could speak for the whole driver; `nodereport` ties it to its node.
  - apiGroups: [{{ $api.group }}]
    resources: [storagecontrollers/{{ if $perNode }}nodereport{{ else }}report{{ end }}]
    resourceNames: [{{ .Values.driver.name | quote }}]
    verbs: [create, watch]
  {{- end }}
  {{- if or $hub $api.clusterWide }}
  # To explain the claims, and show the capacity, of drivers that do not report.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes, pods, nodes, events]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csidrivers, csinodes, csistoragecapacities]
    verbs: [list, watch]
  {{- end }}
  {{- if $serves }}
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # By name rather than by a binding in kube-system, which some clusters do not allow.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [{{ .Release.Namespace | quote }}]
    verbs: [list, watch]
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1alpha1.{{ $api.group }}]
    verbs: [get, delete{{ if $managed }}, patch{{ end }}]
  {{- end }}
  {{- range .Values.rbac.extraRules }}
  - {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "chandler.metadata" (list . "") | nindent 2 }}
rules:
  {{- if $hub }}
  # RBAC cannot tie `create` to a name, but the hub can change no Leases except its own.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames:
      - chandler-api-{{ replace "." "-" $api.group }}
      # Written in place of the first by a replica that serves without holding it.
      - chandler-epoch-{{ replace "." "-" $api.group }}
    verbs: [get, list, watch, update]
  {{- else }}
  {{- if not $perNode }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update]
  {{- end }}
  - apiGroups: [chandler.dev]
    resources: [provisionjournals]
    verbs: [get, list, watch, create, update, patch, delete]
  # Only this namespace, whose UID tells the journal from a copy restored from another cluster.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  {{- end }}
  {{- if .Values.capacity.enabled }}
  - apiGroups: [storage.k8s.io]
    resources: [csistoragecapacities]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  {{- end }}
  {{- if $managed }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "chandler.tlsSecret" . }}]
    verbs: [get, update]
  {{- end }}
{{- range $kind, $metadata := dict "ClusterRole" "chandler.clusterMetadata" "Role" "chandler.metadata" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include $metadata (list $ "") | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ (include $metadata (list $ "") | fromYaml).name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "chandler.name" $ | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
