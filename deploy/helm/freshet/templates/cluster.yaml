{{- with .Values.cluster }}
{{- if .enabled }}
{{- if not .settings }}
{{- fail "`cluster.settings` needs database.postgres, checkpoint-url and lake.warehouse" }}
{{- end }}
apiVersion: freshet.dev/v1alpha1
kind: FreshetCluster
metadata:
  name: {{ $.Release.Name | quote }}
spec:
  image: {{ $.Values.image | quote }}
  imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
  servers: {{ .servers }}
  secretName: {{ quote .secretName }}
  tlsSecretName: {{ quote .tlsSecretName }}
  serviceAccountName: {{ $.Release.Name }}-server
  workerServiceAccountName: {{ $.Release.Name }}-worker
  settings: {{ toJson .settings }}
  resources: {{ toJson .resources }}
  {{- with .url }}
  url: {{ quote . }}
  {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name | quote }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: freshet
      app.kubernetes.io/instance: {{ $.Release.Name | quote }}
{{- end }}
{{- end }}
