{{- if eq (include "chandler.api" .) "serve" }}
{{- $name := include "chandler.name" . }}
{{- $tls := .Values.api.tls -}}
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1alpha1.{{ .Values.api.group }}
  labels:
    {{- include "chandler.labels" . | nindent 4 }}
  {{- if eq $tls.mode "certManager" }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ $name }}-serving
  {{- end }}
spec:
  group: {{ .Values.api.group }}
  version: v1alpha1
  # Below the built-in groups, so that a bare `csistoragecapacities` keeps its meaning.
  groupPriorityMinimum: 100
  versionPriority: 100
  service:
    namespace: {{ .Release.Namespace | quote }}
    name: {{ $name | quote }}
    port: 443
  {{- if eq $tls.mode "secret" }}
  caBundle: {{ b64enc $tls.caBundle }}
  {{- end }}
{{- if eq $tls.mode "managed" }}
---
# Chandler fills this in. It exists beforehand so that Chandler needs no right to create Secrets.
apiVersion: v1
kind: Secret
metadata:
  {{- include "chandler.metadata" (list . "-tls") | nindent 2 }}
{{- else if eq $tls.mode "certManager" }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "chandler.metadata" (list . "-serving") | nindent 2 }}
spec:
  secretName: {{ include "chandler.tlsSecret" . }}
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  issuerRef: {{ $tls.issuerRef | default (dict "name" (print $name "-ca")) | toJson }}
{{- if not $tls.issuerRef }}
---
# A lasting CA, so that a renewal of the serving certificate leaves the APIService's caBundle valid.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "chandler.metadata" (list . "-ca") | nindent 2 }}
spec:
  isCA: true
  commonName: {{ $name }}-ca
  duration: 87600h
  secretName: {{ $name }}-ca
  issuerRef:
    name: {{ $name }}-root
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "chandler.metadata" (list . "-root") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "chandler.metadata" (list . "-ca") | nindent 2 }}
spec:
  ca:
    secretName: {{ $name }}-ca
{{- end }}
{{- end }}
{{- end }}
