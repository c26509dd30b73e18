- source: {kind: ConfigMap, name: chandler-settings, fieldPath: data.namespace}
  targets:
    - select: {labelSelector: "app.kubernetes.io/name=chandler,app.kubernetes.io/component=report-binding"}
      fieldPaths: [subjects.0.namespace]
    - select: {namespace: NAMESPACE}
      fieldPaths: [metadata.namespace]
- source: {kind: ConfigMap, name: chandler-settings, fieldPath: data.apiGroup}
  targets:
    - select: {kind: ClusterRole, labelSelector: "app.kubernetes.io/name=chandler,app.kubernetes.io/component=report-role"}
      fieldPaths: [rules.0.apiGroups.0]
- source: {kind: ConfigMap, name: chandler-settings, fieldPath: data.driver}
  targets:
    - select: {kind: ClusterRole, labelSelector: "app.kubernetes.io/name=chandler,app.kubernetes.io/component=report-role"}
      fieldPaths: [rules.0.resourceNames.0]
    - select: {labelSelector: "app.kubernetes.io/name=chandler,app.kubernetes.io/component=report-role"}
      fieldPaths: [metadata.name]
      options: {delimiter: ":", index: 2}
    - select: {labelSelector: "app.kubernetes.io/name=chandler,app.kubernetes.io/component=report-binding"}
      fieldPaths: [metadata.name, roleRef.name]
      options: {delimiter: ":", index: 2}
- source: {kind: ConfigMap, name: chandler-settings, fieldPath: data.serviceAccount}
  targets:
    - select: {labelSelector: "app.kubernetes.io/name=chandler,app.kubernetes.io/component=report-binding"}
      fieldPaths: [subjects.0.name]
    - select: {labelSelector: "app.kubernetes.io/name=chandler,app.kubernetes.io/component=report-role"}
      fieldPaths: [metadata.name]
      options: {delimiter: ":", index: 3}
    - select: {labelSelector: "app.kubernetes.io/name=chandler,app.kubernetes.io/component=report-binding"}
      fieldPaths: [metadata.name, roleRef.name]
      options: {delimiter: ":", index: 3}
