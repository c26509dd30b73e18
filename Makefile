# docs/testing.md explains each target and the variables that choose the Kubernetes programs.

CARGO ?= cargo
# Tests mostly wait, so more of them run at once than there are cores.
TEST_THREADS ?= 4
TARGET = $(or $(CARGO_TARGET_DIR),target)
LAB = $(TARGET)/debug/lab

.PHONY: build lint test chaos recovery demo page hostpath differential upgrade generate binary image test-node bench

build:
	$(CARGO) build --locked --workspace

lint:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) check --locked --workspace

# With --tests, the binaries share their dependencies with the tests, which are then built once.
test:
	$(CARGO) build --locked --workspace --bins --tests
	$(CARGO) test --locked --workspace --no-fail-fast -- --test-threads=$(TEST_THREADS)

SEED ?= 1
DURATION ?= 1m
USERS ?= 6
chaos: build
	@$(LAB) chaos --seed=$(SEED) --duration=$(DURATION) --users=$(USERS)

recovery: build
	@$(LAB) recovery

demo: build
	@$(LAB) demo

# Writes screenshots of `chandler ui` to target/page.
POOLS ?= 96
CLAIMS ?= 1
page: build
	@$(LAB) page --pools=$(POOLS) --claims=$(CLAIMS) --output=$(TARGET)/page $(CHANDLER:%=--chandler %)

# PROGRAMS is a folder that holds hostpathplugin and, for the snapshots, snapshot-controller.
# The latter needs CHANDLER_SNAPSHOT_CRDS, a folder with the CRD files of its release.
hostpath: build
	@$(LAB) hostpath "$(PROGRAMS)"

# PROGRAMS is a folder that holds csi-provisioner, csi-attacher, csi-resizer and csi-snapshotter.
differential: build
	@$(LAB) differential "$(PROGRAMS)" $(ONLY) --seed=$(SEED)

# FROM is the chandler binary of an earlier release.
upgrade: build
	@$(LAB) upgrade "$(FROM)"

# Rewrites the files that come from the code: the CRDs and docs/flags.md.
generate:
	CHANDLER_GENERATE=1 $(CARGO) test --locked --workspace --test generated

STATIC = RUSTC_WORKSPACE_WRAPPER="$(CURDIR)/deploy/static-rustc" $(CARGO) build --locked --workspace
IMAGE ?= localhost/chandler
PROFILE ?= release
BUILT = $(TARGET)/$(PROFILE:dev=debug)

# ARCH is amd64, arm64 or both. docs/install.md lists what the one that is not this machine's needs.
NATIVE := $(subst x86_64,amd64,$(subst aarch64,arm64,$(shell uname -m)))
ARCH = $(NATIVE)
CPU_amd64 = x86_64
CPU_arm64 = aarch64

# Writes the static binary, as static/ARCH/chandler in the target folder.
binary: $(ARCH:%=binary-%)

binary-$(NATIVE):
	$(STATIC) --profile $(PROFILE) --bin chandler
	@install -D $(BUILT)/chandler $(TARGET)/static/$(NATIVE)/chandler

binary-%: CPU = $(or $(CPU_$*),$(error ARCH must be amd64 or arm64, not $*))
binary-%: TRIPLE = $(CPU)-unknown-linux-gnu
binary-%:
	$(STATIC) --profile $(PROFILE) --bin chandler --target $(TRIPLE) --config 'target.$(TRIPLE).linker="$(CPU)-linux-gnu-gcc"'
	@install -D $(TARGET)/$(TRIPLE)/$(PROFILE:dev=debug)/chandler $(TARGET)/static/$*/chandler

# Writes five image archives, each for every ARCH. TAG defaults to the version.
image: binary
	$(STATIC) --profile $(PROFILE) --bin chandler-image
	@$(BUILT)/chandler-image $(ARCH:%=--binary $(TARGET)/static/%/chandler) --repository $(IMAGE) $(TAG:%=--tag %) --output $(TARGET)/images

# Needs root, which SUDO can give to the run alone. PROGRAMS may hold the Go sidecars.
test-node:
	$(STATIC) --bins
	@$(SUDO) $(LAB) node $(ONLY:%=--only %) $(PROGRAMS:%=--programs %)

# Measures the binary that the images hold. PROGRAMS may hold the four Go sidecars.
RUNS ?= 5
bench:
	$(STATIC) --profile $(PROFILE) --bin chandler --bin lab --bin test-driver
	@$(BUILT)/lab bench --chandler $(BUILT)/chandler --runs $(RUNS) --output $(TARGET)/bench \
		$(ONLY:%=--only %) $(PROGRAMS:%=--programs %)
