apiVersion: v2
name: chandler
description: Runs Chandler beside a CSI driver as its provisioner, attacher, resizer and snapshotter, or alone as a hub
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
