# Tests every change, and publishes a release for a tag. CONTRIBUTING.md says how to cut one.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]
  # Builds and packs a release too, but publishes nothing.
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Prepare the runner
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
          # The tests take the control plane and the kubelet from conda-forge, and Prometheus from apt.
          echo "$CONDA/condabin" >>"$GITHUB_PATH"
          sudo apt-get update -qq
          # Chromium's sandbox needs user namespaces, which Ubuntu restricts.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  # Each binary is built on its own architecture, so that it can be started before it is published.
  build:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: make image ARCH=${{ matrix.arch }}
      - run: target/release/chandler --version
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.arch }}
          path: |
            target/release/chandler
            target/release/chandler-image
          if-no-files-found: error

  pack:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          pattern: "{amd64,arm64}"
          path: binaries
      - name: Pack the images, the chart, the binaries and the krew manifest
        run: |
          # An artifact keeps no modes.
          chmod +x binaries/amd64/*
          export PATH=$PWD/binaries/amd64:$PATH
          tag=$GITHUB_REF_NAME
          if [ "$GITHUB_REF_TYPE" != tag ]; then
            tag=v$(chandler --version | cut -d' ' -f2)
          fi
          deploy/pack-release "$tag" "ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/chandler" \
            "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" binaries release
      - uses: actions/upload-artifact@v6
        with:
          name: release
          path: release
          if-no-files-found: error
          overwrite: true

  # The only job that may write. It runs none of the project's code.
  publish:
    if: github.event_name == 'push' && github.ref_type == 'tag'
    needs: [test, pack]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
      REGISTRY: ghcr.io
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: release
      - name: Push the images and the chart
        run: |
          skopeo login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<<"$GH_TOKEN"
          helm registry login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<<"$GH_TOKEN"
          home=$REGISTRY/${GITHUB_REPOSITORY_OWNER,,}
          version=${GITHUB_REF_NAME#v}
          for archive in images/*.tar; do
            skopeo copy --all "oci-archive:$archive" "docker://$home/$(basename "$archive" .tar):$version"
          done
          helm push "files/chandler-$version.tgz" "oci://$home/charts"
      - name: Make the release's page
        env:
          PRERELEASE: ${{ contains(github.ref_name, '-') }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes --prerelease="$PRERELEASE" files/*
