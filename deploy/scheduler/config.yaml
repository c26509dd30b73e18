# kube-scheduler's --config, with Chandler as an extender. See docs/capacity.md.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
extenders:
  # Chandler's Service. A scheduler on the host's network has no cluster DNS: use the ClusterIP.
  - urlPrefix: https://chandler.chandler.svc/extender
    filterVerb: filter
    prioritizeVerb: prioritize
    # With less, StorageCapacityScoring outweighs --extender-scoring=pack. With more, Chandler
    # outweighs a pod's preferred node affinity.
    weight: 2
    # Every pod in the cluster is sent here, so an outage must not stop scheduling, and a hang
    # must cost little.
    ignorable: true
    httpTimeout: 1s
    # Sends node names in place of whole Nodes.
    nodeCacheCapable: true
    enableHTTPS: true
    tlsConfig:
      serverName: chandler.chandler.svc
      # The APIService's caBundle. Without a CA the scheduler verifies nothing.
      caFile: /etc/kubernetes/chandler/ca.crt
      # From the cluster's client CA, for the user that rbac.yaml names.
      certFile: /etc/kubernetes/chandler/scheduler.crt
      keyFile: /etc/kubernetes/chandler/scheduler.key
