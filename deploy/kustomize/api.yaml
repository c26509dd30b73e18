apiVersion: v1
kind: Service
metadata:
  name: SERVICE
  namespace: NAMESPACE
  labels: {app.kubernetes.io/name: chandler, app.kubernetes.io/component: api}
spec:
  # A pod is unready while its driver is down. If that emptied the Service, the APIService would
  # have no backend, and no namespace in the cluster could finish deleting.
  publishNotReadyAddresses: true
  selector:
    chandler.dev/api-service: SERVICE
  ports:
    - name: api
      port: 443
      targetPort: chandler-api
---
# Chandler fills this in. It exists beforehand so that Chandler needs no right to create Secrets.
apiVersion: v1
kind: Secret
metadata:
  name: SERVICE-tls
  namespace: NAMESPACE
  labels: {app.kubernetes.io/name: chandler, app.kubernetes.io/component: api}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1alpha1.GROUP
  labels: {app.kubernetes.io/name: chandler, app.kubernetes.io/component: api}
spec:
  group: GROUP
  version: v1alpha1
  groupPriorityMinimum: 100
  versionPriority: 100
  service:
    namespace: NAMESPACE
    name: SERVICE
    port: 443
