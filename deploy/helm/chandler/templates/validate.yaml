{{- /* The rules that values.schema.json cannot state. */ -}}
{{- $api := .Values.api }}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,48}[a-z0-9])?$" (include "chandler.name" .)) }}
{{- fail "the release's name cannot name a Service: set fullnameOverride" }}
{{- end }}
{{- if eq (.Values.driver.container.name | default "") "chandler" }}
{{- fail "driver.container.name must not be chandler" }}
{{- end }}
{{- if $api.enabled }}
  {{- if eq (int $api.port) (int .Values.metrics.port) }}
  {{- fail "api.port and metrics.port must differ" }}
  {{- end }}
  {{- if or (eq $api.group "chandler.dev") (hasSuffix ".k8s.io" $api.group) }}
  {{- fail (printf "api.group %s belongs to another API" $api.group) }}
  {{- end }}
  {{- if and (eq $api.tls.mode "secret") (not (contains "BEGIN CERTIFICATE" $api.tls.caBundle)) }}
  {{- fail "api.tls.caBundle must hold the CA in PEM when api.tls.mode is secret" }}
  {{- end }}
  {{- with lookup "apiregistration.k8s.io/v1" "APIService" "" (print "v1alpha1." $api.group) }}
    {{- $holder := print (dig "service" "namespace" "" .spec) "/" (dig "service" "name" "" .spec) }}
    {{- $release := dig "annotations" "meta.helm.sh/release-name" "" .metadata }}
    {{- if or (ne $release $.Release.Name) (not (hasPrefix (print $.Release.Namespace "/") $holder)) }}
    {{- fail (printf "api.group %s is served by %s: give this driver another" $api.group $holder) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $owned := dict
  "csi-address" "driver.socket" "http-endpoint" "metrics.port" "secure-port" "api.port"
  "api-group" "api.group" "enable-capacity" "capacity.enabled" "leader-election" "replicas" }}
{{- range .Values.extraArgs }}
  {{- with get $owned (regexReplaceAll "^-+|=.*$" . "") }}
  {{- fail (printf "extraArgs repeats a flag that the chart derives from %s" .) }}
  {{- end }}
{{- end }}
