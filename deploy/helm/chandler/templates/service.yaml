{{- /* An endpoint for every node is worth its cost only if something scrapes them. */ -}}
{{- if or (not .Values.driver.perNode) .Values.metrics.serviceMonitor.enabled -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "chandler.metadata" (list . "") | nindent 2 }}
spec:
  # A pod is unready while its driver is down. If that emptied the Service, the APIService would
  # have no backend, and no namespace in the cluster could finish deleting.
  publishNotReadyAddresses: true
  selector:
    {{- include "chandler.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: 8080
      targetPort: {{ .Values.metrics.port }}
    {{- if eq (include "chandler.api" .) "serve" }}
    - name: api
      port: 443
      targetPort: {{ .Values.api.port }}
    {{- end }}
{{- end }}
{{- with .Values.metrics.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "chandler.metadata" (list $ "") | nindent 2 }}
    {{- range $key, $value := .labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "chandler.selector" $ | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .interval }}
{{- end }}
{{- end }}
