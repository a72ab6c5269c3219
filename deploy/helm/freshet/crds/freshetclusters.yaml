apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: freshetclusters.freshet.dev
spec:
  group: freshet.dev
  scope: Namespaced
  names: { kind: FreshetCluster, plural: freshetclusters, singular: freshetcluster, categories: [freshet] }
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: { status: {} }
      additionalPrinterColumns:
        - { name: Servers, type: integer, jsonPath: ".status.readyServers" }
        - { name: Ready, type: string, jsonPath: ".status.conditions[?(@.type=='Ready')].status" }
        - { name: Age, type: date, jsonPath: ".metadata.creationTimestamp" }
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            metadata:
              type: object
              properties:
                name: { type: string, maxLength: 40, pattern: "^[a-z][-a-z0-9]*$" }
            spec:
              type: object
              required: [image, secretName, tlsSecretName, serviceAccountName]
              properties:
                image: { type: string, description: Of servers and workers. }
                imagePullSecrets: { type: array, items: { type: string } }
                servers: { type: integer, minimum: 0, maximum: 100, default: 2 }
                secretName: { type: string, description: Its keys become the environment of servers and workers. }
                tlsSecretName: { type: string, description: "With tls.crt, tls.key and ca.crt, for the DNS name freshet." }
                serviceAccountName: { type: string, description: "Of the servers, which create, list and delete pods." }
                workerServiceAccountName: { type: string, default: default }
                settings: { type: object, description: Freshet's settings., x-kubernetes-preserve-unknown-fields: true }
                resources: { type: object, description: Of each server., x-kubernetes-preserve-unknown-fields: true }
                url: { type: string, description: "Where the operator reaches the API, if not by plain HTTP at the Service." }
            status:
              type: object
              properties:
                observedGeneration: { type: integer }
                readyServers: { type: integer }
                url: { type: string }
                conditions:
                  type: array
                  items:
                    type: object
                    properties:
                      type: { type: string }
                      status: { type: string }
                      reason: { type: string }
                      message: { type: string }
                      lastTransitionTime: { type: string, format: date-time }
