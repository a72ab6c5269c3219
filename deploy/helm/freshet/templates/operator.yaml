apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-operator
spec:
  # It takes no lease, so there is one at a time.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: freshet-operator
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: {{ .Release.Name }}-operator
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, seccompProfile: { type: RuntimeDefault } }
      imagePullSecrets:
        {{- range .Values.imagePullSecrets }}
        - name: {{ quote . }}
        {{- end }}
      containers:
        - name: operator
          image: {{ required "set `image` to where you pushed Freshet's image" .Values.image | quote }}
          command: [freshet, operator, --namespace, {{ .Release.Namespace | quote }}, --set=logging.format=json]
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
