# For those who build with Docker; `make image` writes the same images without it.
#
#   docker build -f deploy/Dockerfile -t REGISTRY/chandler .
#   docker build -f deploy/Dockerfile -t REGISTRY/chandler-attacher --target attacher .
#   docker build -f deploy/Dockerfile -t REGISTRY/chandler --platform linux/arm64 .

# The compiler runs on the builder's own architecture, so nothing is emulated.
FROM --platform=$BUILDPLATFORM rust:1.95 AS build
ARG BUILDARCH
ARG TARGETARCH
RUN if [ "$TARGETARCH" != "$BUILDARCH" ]; then \
        case "$TARGETARCH" in \
            amd64) rustup target add x86_64-unknown-linux-gnu ;; \
            arm64) rustup target add aarch64-unknown-linux-gnu ;; \
            *) echo "only amd64 and arm64 can be cross-compiled, not $TARGETARCH" >&2; exit 1 ;; \
        esac \
        && apt-get update \
        && apt-get install --yes --no-install-recommends "crossbuild-essential-$TARGETARCH"; \
    fi
WORKDIR /src
COPY . .
RUN make binary ARCH="$TARGETARCH" \
    && install -D "target/static/$TARGETARCH/chandler" /image/chandler \
    && for part in provisioner attacher resizer snapshotter; do ln -s chandler /image/csi-$part; done

# The user stays 0, as in the Go sidecars' images: a driver that runs as root owns its socket.
FROM scratch AS base
COPY --from=build /image/ /

FROM base AS provisioner
ENTRYPOINT ["/csi-provisioner"]

FROM base AS attacher
ENTRYPOINT ["/csi-attacher"]

FROM base AS resizer
ENTRYPOINT ["/csi-resizer"]

FROM base AS snapshotter
ENTRYPOINT ["/csi-snapshotter"]

FROM base AS chandler
ENTRYPOINT ["/chandler"]
