# docs/testing.md explains each target and the variables that choose the Kubernetes programs.

CARGO ?= cargo
# Tests mostly wait, so more of them run at once than there are cores.
TEST_THREADS ?= 4
BED = $(or $(CARGO_TARGET_DIR),target)/debug/bed

.PHONY: build lint test demo hostpath differential

build:
	$(CARGO) build --locked --workspace

lint:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) check --locked --workspace

test: build
	$(CARGO) test --locked --workspace --no-fail-fast -- --test-threads=$(TEST_THREADS)

demo: build
	@$(BED) demo

# PROGRAMS is a folder that holds hostpathplugin.
hostpath: build
	@$(BED) hostpath "$(PROGRAMS)"

# PROGRAMS is a folder that holds csi-provisioner, csi-attacher and csi-resizer.
differential: build
	@$(BED) differential "$(PROGRAMS)" $(ONLY)
