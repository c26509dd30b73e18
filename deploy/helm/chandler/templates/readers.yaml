{{- if eq (include "chandler.api" .) "serve" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "chandler.clusterMetadata" (list . ":view") | nindent 2 }}
    {{- if .Values.rbac.aggregateToView }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- end }}
rules:
  - apiGroups: [{{ .Values.api.group }}]
    resources: [csistoragecapacities, provisions, snapshotoperations, storagecontrollers, storagepools, topologysegments, volumeoperations, workqueues]
    verbs: [get, list, watch]
{{- with .Values.api.extenderUsers }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "chandler.clusterMetadata" (list $ ":extender") | nindent 2 }}
rules:
  - nonResourceURLs: [/extender/*]
    verbs: [post]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "chandler.clusterMetadata" (list $ ":extender") | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "chandler.clusterName" $ }}:extender
subjects:
  {{- range . }}
  - apiGroup: rbac.authorization.k8s.io
    kind: User
    name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
