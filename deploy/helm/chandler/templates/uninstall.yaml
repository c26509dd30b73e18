{{- with and (not .Values.hub) .Values.uninstall.waitForJournal -}}
# An open journal entry may be a volume with no PV, which only a running Chandler can settle.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "chandler.name" $ }}-journal-open
  namespace: {{ $.Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  {{- include "chandler.pod" $ | nindent 2 }}
  restartPolicy: Never
  containers:
    - {{ include "chandler.container" $ | indent 6 | trim }}
      args:
        - check
        - --driver={{ $.Values.driver.name }}
        - --wait-for-journal={{ . }}
      terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
