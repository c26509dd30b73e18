{{- define "chandler.name" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{/* Cluster-scoped objects carry the namespace too: releases in two namespaces may share a name. */}}
{{- define "chandler.clusterName" -}}
chandler:{{ .Release.Namespace }}:{{ include "chandler.name" . }}
{{- end }}

{{/* What the release does about the API: serve, report or off. */}}
{{- define "chandler.api" -}}
{{- if not .Values.api.enabled -}}
off
{{- else if or .Values.api.report .Values.driver.perNode -}}
report
{{- else -}}
serve
{{- end }}
{{- end }}

{{- define "chandler.selector" -}}
app.kubernetes.io/name: chandler
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: controller
{{- end }}

{{- define "chandler.labels" -}}
{{ include "chandler.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The metadata of a namespaced object: (list $ NAME-SUFFIX). */}}
{{- define "chandler.metadata" -}}
name: {{ print (include "chandler.name" (first .)) (last .) | quote }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "chandler.labels" (first .) | nindent 2 }}
{{- end }}

{{- define "chandler.clusterMetadata" -}}
name: {{ include "chandler.clusterName" (first .) }}{{ last . }}
labels:
  {{- include "chandler.labels" (first .) | nindent 2 }}
{{- end }}

{{/* What the controller's container and the uninstall check's have in common. */}}
{{- define "chandler.container" -}}
{{- $security := deepCopy (.Values.securityContext | default dict) }}
{{- if and .Values.hub (eq (toString $security.runAsUser) "0") }}
{{- $security = mergeOverwrite $security (dict "runAsUser" 65532 "runAsNonRoot" true) }}
{{- end -}}
name: chandler
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{ if .Values.hub }}{{ toJson .Values.hubResources }}{{ else }}{{ toJson .Values.resources }}{{ end }}
securityContext: {{ toJson $security }}
{{- end }}

{{- define "chandler.pod" -}}
serviceAccountName: {{ include "chandler.name" . | quote }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext: {{ toJson .Values.podSecurityContext }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{- define "chandler.tlsSecret" -}}
{{- if eq .Values.api.tls.mode "secret" -}}
{{ required "api.tls.secretName is required when api.tls.mode is secret" .Values.api.tls.secretName }}
{{- else if eq .Values.api.tls.mode "certManager" -}}
{{ include "chandler.name" . }}-serving
{{- else -}}
{{ include "chandler.name" . }}-tls
{{- end }}
{{- end }}
