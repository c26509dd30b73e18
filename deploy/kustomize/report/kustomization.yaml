# The form of the component for a central driver that reports to a hub or to another driver. It
# adds the journal's CRD and a few rights, and no Service, Secret or APIService.
#
# The words in capitals are filled in from a ConfigMap named chandler-settings among your resources.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - crds.yaml
  - rbac.yaml
replacements:
  - path: replacements.yaml
