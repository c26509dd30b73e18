# For those who build with Docker; `make image` writes the same images without it.
#
#   docker build -f deploy/Dockerfile -t REGISTRY/chandler .
#   docker build -f deploy/Dockerfile -t REGISTRY/chandler-attacher --target attacher .

FROM rust:1.95 AS build
WORKDIR /src
COPY . .
RUN RUSTC_WORKSPACE_WRAPPER=/src/deploy/static-rustc cargo build --locked --release --bin chandler \
    && install -D target/release/chandler /image/chandler \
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
