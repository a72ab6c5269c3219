# Required: where you pushed the image that the Dockerfile builds.
image: ""
# Names of Secrets.
imagePullSecrets: []

operator:
  # The Secrets of further FreshetClusters. It reads their API keys.
  secretNames: []
  resources:
    requests: { cpu: 20m, memory: 64Mi }
    limits: { memory: 256Mi }

# A FreshetCluster with the release's name.
cluster:
  enabled: true
  servers: 2
  # Its keys become the environment of servers and workers.
  secretName: freshet
  # With tls.crt, tls.key and ca.crt, for the DNS name `freshet`.
  tlsSecretName: freshet-members
  # Any of Freshet's settings. They must include database.postgres, checkpoint-url and lake.warehouse.
  settings: {}
  # Of each server.
  resources:
    requests: { cpu: "1", memory: 2Gi }
  # Where the operator reaches the API, if not by plain HTTP at the Service.
  url: ""
