# Targets are picked by their placeholder names, so names are filled in last.
- source: {kind: ConfigMap, name: chandler-settings, fieldPath: data.serviceAccount}
  targets:
    - select: {labelSelector: "app.kubernetes.io/name=chandler,app.kubernetes.io/component=binding"}
      fieldPaths: [subjects.0.name]
- source: {kind: ConfigMap, name: chandler-settings, fieldPath: data.namespace}
  targets:
    - select: {labelSelector: "app.kubernetes.io/name=chandler,app.kubernetes.io/component=binding"}
      fieldPaths: [subjects.0.namespace]
    - select: {kind: ClusterRole, name: "chandler:GROUP"}
      fieldPaths: [rules.1.resourceNames.0]
    - select: {kind: APIService, name: v1alpha1.GROUP}
      fieldPaths: [spec.service.namespace]
    - select: {namespace: NAMESPACE}
      fieldPaths: [metadata.namespace]
- source: {kind: ConfigMap, name: chandler-settings, fieldPath: data.apiService}
  targets:
    - select: {kind: APIService, name: v1alpha1.GROUP}
      fieldPaths: [spec.service.name]
    - select: {kind: Role, name: "chandler:GROUP"}
      fieldPaths: [rules.0.resourceNames.0]
      options: {delimiter: "-", index: 0}
    - select: {kind: Secret, name: SERVICE-tls}
      fieldPaths: [metadata.name]
      options: {delimiter: "-", index: 0}
    - select: {kind: Service, name: SERVICE}
      fieldPaths: ["spec.selector.[chandler.dev/api-service]", metadata.name]
- source: {kind: ConfigMap, name: chandler-settings, fieldPath: data.apiGroup}
  targets:
    - select: {kind: ClusterRole, name: "chandler:GROUP:view"}
      fieldPaths: [rules.0.apiGroups.0]
    - select: {kind: ClusterRole, name: "chandler:GROUP"}
      fieldPaths: [rules.0.resourceNames.0]
      options: {delimiter: ., index: 1}
    - select: {kind: APIService, name: v1alpha1.GROUP}
      fieldPaths: [spec.group]
    - select: {kind: APIService, name: v1alpha1.GROUP}
      fieldPaths: [metadata.name]
      options: {delimiter: ., index: 1}
    - select: {labelSelector: "app.kubernetes.io/name=chandler,app.kubernetes.io/component=binding"}
      fieldPaths: [roleRef.name]
      options: {delimiter: ":", index: 1}
    - select: {group: rbac.authorization.k8s.io, labelSelector: app.kubernetes.io/name=chandler}
      fieldPaths: [metadata.name]
      options: {delimiter: ":", index: 1}
