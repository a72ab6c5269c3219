{{- /* Each may do only what it does, and only in this namespace. Workers never call Kubernetes. */}}
{{- $rules := `
operator:
  - { apiGroups: [freshet.dev], resources: [freshetclusters], verbs: [get, list, watch] }
  - { apiGroups: [freshet.dev], resources: [freshetpipelines], verbs: [get, list, watch, patch] }
  - { apiGroups: [freshet.dev], resources: [freshetclusters/status, freshetpipelines/status], verbs: [patch] }
  - { apiGroups: [""], resources: [configmaps, services], verbs: [get, create, patch] }
  - { apiGroups: [apps], resources: [deployments], verbs: [get, list, watch, create, patch] }
server:
  - { apiGroups: [""], resources: [pods], verbs: [create, list, delete] }
` | fromYaml }}
{{- $secrets := dict "apiGroups" (list "") "resources" (list "secrets") "verbs" (list "get") }}
{{- $_ := set $secrets "resourceNames" (prepend .Values.operator.secretNames .Values.cluster.secretName) }}
{{- $_ := set $rules "operator" (append $rules.operator $secrets) }}
{{- range $part := list "operator" "server" "worker" }}
{{- $name := printf "%s-%s" $.Release.Name $part }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
{{- with get $rules $part }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
rules: {{ toJson . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }} }
{{- end }}
{{- end }}
