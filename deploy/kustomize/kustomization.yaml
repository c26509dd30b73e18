# What Chandler needs besides a driver's own manifests: the journal's CRD, a few more rights, and
# the API's Service and APIService. docs/migration.md shows its use.
#
# This form is for the one driver that serves the API. The others take report/ or node-report/.
#
# The words in capitals are filled in from a ConfigMap named chandler-settings among your resources.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - crds.yaml
  - rbac.yaml
  - api.yaml
replacements:
  - path: replacements.yaml
