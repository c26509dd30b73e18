apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: chandler
spec:
  version: "@TAG@"
  homepage: "@URL@"
  shortDescription: Explain why a pod's volume is not ready
  description: |
    `kubectl chandler why pod/NAME` follows a pod to its claims, volumes and
    attachments, and says which step is stuck, why, and what to do next.
    `kubectl chandler ui` shows the cluster's pools and waiting claims on a
    live page. Both only read, with your own kubeconfig and rights.
  caveats: |
    Most of the answers come from Chandler's API in the cluster. To install it:
      @URL@/blob/@TAG@/docs/install.md

    For completion through kubectl, add a link beside the plugin:
      ln -s kubectl-chandler "${KREW_ROOT:-$HOME/.krew}/bin/kubectl_complete-chandler"
  platforms:
    - selector:
        matchLabels: {os: linux, arch: amd64}
      uri: "@URL@/releases/download/@TAG@/chandler-linux-amd64.tar.gz"
      sha256: "@SHA256_amd64@"
      bin: chandler
    - selector:
        matchLabels: {os: linux, arch: arm64}
      uri: "@URL@/releases/download/@TAG@/chandler-linux-arm64.tar.gz"
      sha256: "@SHA256_arm64@"
      bin: chandler
