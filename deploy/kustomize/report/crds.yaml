# Written by `make generate`.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: provisionjournals.chandler.dev
spec:
  group: chandler.dev
  names:
    kind: ProvisionJournal
    plural: provisionjournals
    singular: provisionjournal
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.driver
      name: Driver
      type: string
    - jsonPath: .spec.node
      name: Node
      type: string
    - jsonPath: .spec.entries[0].volumeName
      name: First Volume
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          ProvisionJournal holds CreateVolume requests that have no PersistentVolume yet.
          Chandler replays them after a crash; deleting one by hand can leak volumes.
        properties:
          spec:
            description: The open requests of one batch, and who may replay them.
            properties:
              driver:
                description: The CSI driver that may replay the entries.
                type: string
              entries:
                default: []
                description: The requests. Each names its secret and never holds a secret's values.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              formatVersion:
                description: >-
                  How to read the entries. A version of Chandler that does not know it leaves the
                  object alone.
                format: uint32
                minimum: 0.0
                type: integer
              node:
                description: In per-node mode, the node that may replay the entries.
                nullable: true
                type: string
              topologies:
                description: The lists of topology terms that entries refer to by index.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
            required:
            - driver
            - formatVersion
            type: object
        required:
        - spec
        title: ProvisionJournal
        type: object
    served: true
    storage: true
