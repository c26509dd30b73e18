apiVersion: v2
name: chandler
description: Runs a CSI driver's controller with Chandler as its provisioner, attacher and resizer
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
