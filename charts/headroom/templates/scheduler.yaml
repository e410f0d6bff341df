{{- define "headroom.schedulerConfig" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection:
  resourceNamespace: {{ .Release.Namespace | quote }}
  resourceName: headroom-scheduler
# Space is held on every node that passed until the choice is written, so that must not queue.
clientConnection: {qps: 200, burst: 400}
# Otherwise the extender sees a sample of a large cluster, which may leave out the only node that fits.
percentageOfNodesToScore: 100
profiles:
  - schedulerName: {{ .Values.scheduler.name | quote }}
extenders:
  - urlPrefix: http://127.0.0.1:9809
    filterVerb: filter
    prioritizeVerb: prioritize
    preemptVerb: preempt
    weight: {{ .Values.scheduler.weight }}
    nodeCacheCapable: true
{{- end }}

{{- if .Values.scheduler.enabled }}
{{- if and .Values.metrics.enabled (has (int .Values.metrics.port) (list 9809 10259)) }}
  {{- fail "metrics.port cannot be 9809 or 10259, on which the scheduler's pod listens already" }}
{{- end }}
{{- $version := regexFind "^v[0-9]+\\.[0-9]+\\.[0-9]+" .Capabilities.KubeVersion.Version }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "headroom.metadata" (list . "headroom-scheduler") | nindent 2 }}
data:
  scheduler.yaml: |
    {{- include "headroom.schedulerConfig" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "headroom.metadata" (list . "headroom-scheduler") | nindent 2 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  selector:
    matchLabels:
      {{- include "headroom.selector" "scheduler" | nindent 6 }}
  template:
    metadata:
      {{- include "headroom.podMetadata" (dict
        "selector" (include "headroom.selector" "scheduler")
        "settings" .Values.scheduler
        "annotations" (dict "kubectl.kubernetes.io/default-container" "extender" "checksum/config" (include "headroom.schedulerConfig" . | sha256sum))
      ) | nindent 6 }}
    spec:
      serviceAccountName: headroom-scheduler
      {{- include "headroom.placement" (list . .Values.scheduler) | nindent 6 }}
      containers:
        - name: extender
          {{- include "headroom.image" . | nindent 10 }}
          args:
            - scheduler
            - --namespace={{ .Release.Namespace }}
            - --listen=127.0.0.1:9809
            - --strategy={{ .Values.scheduler.strategy }}
          {{- if .Values.metrics.enabled }}
            - --metrics-address=[$(POD_IP)]:{{ .Values.metrics.port }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- include "headroom.env" (list .Values.scheduler.env "POD_IP") | nindent 12 }}
          resources: {{ toJson .Values.scheduler.resources }}
          {{- include "headroom.confined" . | nindent 10 }}
        - name: kube-scheduler
          image: {{ .Values.scheduler.kubeScheduler.image | default (print "registry.k8s.io/kube-scheduler:" $version) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [kube-scheduler]
          args:
            - --config=/config/scheduler.yaml
            # It serves only its health, so it needs nothing from kube-system.
            - --authentication-skip-lookup
            # No event tells kube-scheduler that an extender has changed its mind. The default is five minutes.
            - --pod-max-in-unschedulable-pods-duration=5s
          livenessProbe:
            httpGet: {path: /healthz, port: 10259, scheme: HTTPS}
            initialDelaySeconds: 30
            timeoutSeconds: 10
            failureThreshold: 8
          resources: {{ toJson .Values.scheduler.kubeScheduler.resources }}
          {{- include "headroom.confined" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - {name: config, configMap: {name: headroom-scheduler}}
{{- end }}
