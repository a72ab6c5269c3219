apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: freshetpipelines.freshet.dev
spec:
  group: freshet.dev
  scope: Namespaced
  names: { kind: FreshetPipeline, plural: freshetpipelines, singular: freshetpipeline, categories: [freshet] }
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: { status: {} }
      additionalPrinterColumns:
        - { name: Cluster, type: string, jsonPath: ".spec.cluster" }
        - { name: State, type: string, jsonPath: ".status.state" }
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
                name: { type: string, maxLength: 63, pattern: "^[a-z][-a-z0-9]*$" }
            spec:
              type: object
              required: [cluster, sql]
              properties:
                cluster:
                  type: string
                  description: A FreshetCluster of this namespace.
                  x-kubernetes-validations: [{ rule: self == oldSelf, message: a pipeline can't move to another cluster }]
                sql: { type: string, description: The pipeline's script. }
                parallelism: { type: integer, minimum: 1 }
                adopt: { type: boolean, description: Take over a pipeline of this name that was made by other means. }
                stopped: { type: boolean, default: false }
            status:
              type: object
              properties:
                observedGeneration: { type: integer }
                ownsPipeline: { type: boolean }
                state: { type: string }
                version: { type: integer }
                parallelism: { type: integer }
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
