# The form of the component for a per-node driver. It differs from ../report in one right: with
# `report` a node's pod could speak for the whole driver, while `nodereport` ties it to its node.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../report
patches:
  - target:
      kind: ClusterRole
      labelSelector: app.kubernetes.io/name=chandler,app.kubernetes.io/component=report-role
    patch: |
      - {op: replace, path: /rules/0/resources/0, value: storagecontrollers/nodereport}
