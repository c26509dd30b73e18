{{- /* The rules that values.schema.json cannot state. */ -}}
{{- $api := .Values.api }}
{{- $driver := .Values.driver }}
{{- $form := include "chandler.api" . }}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,48}[a-z0-9])?$" (include "chandler.name" .)) }}
{{- fail "the release's name cannot name a Service: set fullnameOverride" }}
{{- end }}
{{- if .Values.hub }}
  {{- $forDrivers := dict
    "driver.name" $driver.name "driver.container" $driver.container "driver.perNode" $driver.perNode
    "driver.snapshots" $driver.snapshots "driver.healthPort" $driver.healthPort
    "extraContainers" .Values.extraContainers "capacity.enabled" .Values.capacity.enabled
    "rbac.secrets" .Values.rbac.secrets "api.report" $api.report }}
  {{- range $name, $value := $forDrivers }}
    {{- if $value }}
    {{- fail (printf "a hub has no driver, so it takes no %s: install the driver as another release, with api.report=true" $name) }}
    {{- end }}
  {{- end }}
  {{- if not $api.enabled }}
  {{- fail "a hub only serves the API, so api.enabled must stay true" }}
  {{- end }}
  {{- if not (deepEqual .Values.resources (dict "requests" (dict "cpu" "10m" "memory" "64Mi"))) }}
  {{- fail "a hub takes hubResources in place of resources" }}
  {{- end }}
{{- else if not (and $driver.name $driver.container.image) }}
{{- fail "driver.name and driver.container.image are required; for the API alone, set hub=true" }}
{{- end }}
{{- if eq ($driver.container.name | default "") "chandler" }}
{{- fail "driver.container.name must not be chandler" }}
{{- end }}
{{- if and $driver.hostSocketDir (not $driver.perNode) }}
{{- fail "driver.hostSocketDir needs driver.perNode" }}
{{- end }}
{{- with $driver.healthPort }}
  {{- if or (eq (int .) (int $.Values.metrics.port)) (and (eq $form "serve") (eq (int .) (int $api.port))) }}
  {{- fail "driver.healthPort must differ from metrics.port and api.port" }}
  {{- end }}
{{- end }}
{{- if and (or $api.report $api.clusterWide) (not $api.enabled) }}
{{- fail "api.report and api.clusterWide need api.enabled" }}
{{- end }}
{{- if and $api.enabled (or (eq $api.group "chandler.dev") (hasSuffix ".k8s.io" $api.group)) }}
{{- fail (printf "api.group %s belongs to another API" $api.group) }}
{{- end }}
{{- if and (eq $form "report") (or $api.clusterWide $api.extenderUsers (ne $api.tls.mode "managed")) }}
{{- fail "a release that reports serves nothing: give api.clusterWide, api.tls and api.extenderUsers to the one that serves" }}
{{- end }}
{{- if eq $form "serve" }}
  {{- if eq (int $api.port) (int .Values.metrics.port) }}
  {{- fail "api.port and metrics.port must differ" }}
  {{- end }}
  {{- if and (eq $api.tls.mode "secret") (not (contains "BEGIN CERTIFICATE" $api.tls.caBundle)) }}
  {{- fail "api.tls.caBundle must hold the CA in PEM when api.tls.mode is secret" }}
  {{- end }}
  {{- with lookup "apiregistration.k8s.io/v1" "APIService" "" (print "v1alpha1." $api.group) }}
    {{- $holder := print (dig "service" "namespace" "" .spec) "/" (dig "service" "name" "" .spec) }}
    {{- $release := dig "annotations" "meta.helm.sh/release-name" "" .metadata }}
    {{- if or (ne $release $.Release.Name) (not (hasPrefix (print $.Release.Namespace "/") $holder)) }}
    {{- $remedy := "set api.report=true if that is a hub or has api.clusterWide, or give this driver another group" }}
    {{- if $.Values.hub }}
    {{- $remedy = "make that install report first, or give it api.clusterWide=true in place of a hub" }}
    {{- end }}
    {{- fail (printf "api.group %s is served by %s: %s" $api.group $holder $remedy) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $owned := dict
  "csi-address" "driver.socket" "http-endpoint" "metrics.port" "secure-port" "api.port"
  "api-group" "api.group" "enable-capacity" "capacity.enabled" "leader-election" "replicas"
  "report" "api.report" "cluster-wide" "api.clusterWide" }}
{{- if $driver.perNode }}
{{- $owned = set $owned "node-deployment" "driver.perNode" }}
{{- end }}
{{- if $driver.healthPort }}
{{- $owned = merge $owned (dict "health-port" "driver.healthPort" "health-endpoint" "driver.healthPort") }}
{{- end }}
{{- range .Values.extraArgs }}
  {{- if and (regexMatch "^-+controllers=" .) (ne (contains "snapshotter" .) (not (empty $driver.snapshots))) }}
  {{- fail "--controllers in extraArgs must name the snapshotter exactly when driver.snapshots, which grants its rights, is true" }}
  {{- end }}
  {{- with get $owned (regexReplaceAll "^-+|=.*$" . "") }}
  {{- fail (printf "extraArgs repeats a flag that the chart derives from %s" .) }}
  {{- end }}
{{- end }}
