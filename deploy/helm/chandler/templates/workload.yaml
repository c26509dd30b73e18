{{- $api := .Values.api }}
{{- $hub := .Values.hub }}
{{- $perNode := .Values.driver.perNode }}
{{- $serves := eq (include "chandler.api" .) "serve" }}
{{- $tlsFiles := and $serves (ne $api.tls.mode "managed") }}
{{- $socketMount := dict "name" "socket" "mountPath" (dir .Values.driver.socket) -}}
apiVersion: apps/v1
kind: {{ if $perNode }}DaemonSet{{ else }}Deployment{{ end }}
metadata:
  {{- include "chandler.metadata" (list . "") | nindent 2 }}
spec:
  {{- if not $perNode }}
  replicas: {{ .Values.replicas }}
  strategy:
    # On the host's network a second pod cannot share a node's ports with the first.
    rollingUpdate:
      maxSurge: {{ ternary 0 1 .Values.hostNetwork }}
      maxUnavailable: {{ ternary 1 0 .Values.hostNetwork }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "chandler.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "chandler.labels" . | fromYaml) .Values.podLabels | toJson }}
      annotations: {{ merge (dict) .Values.podAnnotations (dict "kubectl.kubernetes.io/default-container" "chandler") | toJson }}
    spec:
      {{- include "chandler.pod" . | nindent 6 }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      topologySpreadConstraints: {{ toJson .Values.topologySpreadConstraints }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- if .Values.affinity }}
      affinity:
        {{- toYaml .Values.affinity | nindent 8 }}
      {{- else if not $perNode }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "chandler.selector" . | nindent 20 }}
      {{- end }}
      containers:
        # Chandler starts first: the Service lists a pod as soon as it has an address.
        - {{ include "chandler.container" . | indent 10 | trim }}
          args:
            {{- if $hub }}
            - hub
            {{- else }}
            - {{ print "--csi-address=" .Values.driver.socket | quote }}
            {{- end }}
            {{- if $perNode }}
            - --node-deployment
            {{- else }}
            - --leader-election
            {{- end }}
            {{- if .Values.driver.snapshots }}
            - --controllers=provisioner,{{ if not $perNode }}attacher,resizer,{{ end }}snapshotter
            {{- end }}
            {{- with .Values.driver.healthPort }}
            - --health-port={{ . }}
            {{- end }}
            - --http-endpoint=:{{ .Values.metrics.port }}
            - --logging-format={{ .Values.log.format }}
            - --v={{ .Values.log.level }}
            {{- if .Values.capacity.enabled }}
            - --enable-capacity
            {{- /* A node's capacity objects belong to its pod, so that they go with the node. */}}
            - --capacity-ownerref-level={{ if $perNode }}0{{ else }}2{{ end }}
            {{- end }}
            {{- if $serves }}
            - --secure-port={{ $api.port }}
            - --api-group={{ $api.group }}
            - --api-service={{ include "chandler.name" . }}
            - --unregister-with-namespace
            {{- if and $api.clusterWide (not $hub) }}
            - --cluster-wide
            {{- end }}
            {{- else if $api.enabled }}
            - --report
            - --api-group={{ $api.group }}
            {{- end }}
            {{- if $tlsFiles }}
            - --tls-cert-file=/tls/tls.crt
            - --tls-private-key-file=/tls/tls.key
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- $fields := dict "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" "POD_IP" "status.podIP" }}
            {{- if $perNode }}
            {{- $fields = set $fields "NODE_NAME" "spec.nodeName" }}
            {{- end }}
            {{- range $name, $field := $fields }}
            - name: {{ $name }}
              valueFrom:
                fieldRef:
                  fieldPath: {{ $field }}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .Values.metrics.port }}
            {{- if $serves }}
            - name: api
              containerPort: {{ $api.port }}
            {{- end }}
          livenessProbe:
            httpGet:
              path: /livez
              port: metrics
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: {{ ternary "api" "metrics" $serves }}
              scheme: {{ ternary "HTTPS" "HTTP" $serves }}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            {{- if not $hub }}
            - {{ toJson $socketMount }}
            {{- end }}
            {{- if $tlsFiles }}
            - name: tls
              mountPath: /tls
              readOnly: true
            {{- end }}
        {{- if not $hub }}
        {{- $driver := deepCopy .Values.driver.container }}
        {{- if and .Values.driver.healthPort (not $driver.livenessProbe) }}
        {{- /* Three minutes of failures, so that a restart of Chandler does not restart the driver. */}}
        {{- $get := dict "path" "/healthz" "port" (int .Values.driver.healthPort) }}
        {{- $driver = set $driver "livenessProbe" (dict "httpGet" $get "timeoutSeconds" 5 "periodSeconds" 10 "failureThreshold" 18) }}
        {{- end }}
        {{- range prepend .Values.extraContainers $driver }}
        {{- $mounts := append (.volumeMounts | default list) $socketMount }}
        - {{ merge (dict "volumeMounts" $mounts) . (dict "name" "driver") | toYaml | indent 10 | trim }}
        {{- end }}
        {{- end }}
      volumes:
        {{- if $perNode }}
        - name: socket
          hostPath:
            path: {{ .Values.driver.hostSocketDir | default (print "/var/lib/kubelet/plugins/" .Values.driver.name) | quote }}
            type: DirectoryOrCreate
        {{- else if not $hub }}
        - name: socket
          emptyDir: {}
        {{- end }}
        {{- if $tlsFiles }}
        - name: tls
          secret:
            secretName: {{ include "chandler.tlsSecret" . | quote }}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- if and (not $perNode) (gt (int .Values.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "chandler.metadata" (list . "") | nindent 2 }}
spec:
  minAvailable: 1
  # A driver that crashes in every replica must not hold up the drain of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "chandler.selector" . | nindent 6 }}
{{- end }}
