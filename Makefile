# Everything is installed into .venv and .lab, but for the system packages that the lab needs.
PYTHON ?= python3
SHARDS ?= 2
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Whose turn it is among the sampled lab tests. Each commit to the driver or its tests moves it on.
HEADROOM_TURN ?= $(shell git rev-list --count HEAD -- csi_driver tests 2>/dev/null)
SAMPLED = HEADROOM_SAMPLE=1 HEADROOM_TURN=$(HEADROOM_TURN)

LAB = .venv/bin/python -m tests.lab
PYTEST = pytest -v --no-header --durations=10 -p no:cacheprovider
LAB_PYTEST = $(LAB) --shards $(SHARDS) $(PYTEST)
AS_ROOT = $(if $(filter 0,$(shell id -u)),,sudo env "PATH=$(PATH)")
CLUSTER = $(AS_ROOT) tests/cluster/enter.sh
CLUSTER_PYTEST = $(CLUSTER) $(PYTEST)
BUILD = $(AS_ROOT) unshare --mount --pid --fork --kill-child --mount-proc tests/cluster/setup.sh

.PHONY: test-cluster test-cluster-nodes test-cluster-whole bench-cluster cluster-programs sidecars image
.PHONY: test-e2e test-e2e-mirror test-e2e-thin e2e-suite released-image release test-release
.PHONY: test-all test-lab-rest test-host-and-release test-quick test-variants test-older-lvm test-bare test-systemd
.PHONY: demo test test-unit test-host test-lab test-faults lint proto bench picture schemas lab clients

demo: lab
	@$(LAB) python -m tests.lab.demo

# The main job on real LVM.
QUICK = $(addprefix tests/lab/test_,$(addsuffix .py,capacity controller formats growth node thin wiping writing))
# Three tests of Kubernetes' storage suite.
SAMPLE = \(default fs\)\] (subPath should support existing directory|capacity provides)|\(block volmode\)\] volumes should store

test: lab
	@$(MAKE) --no-print-directory -j2 -O test-unit test-quick

test-quick: lab
	$(SAMPLED) $(LAB_PYTEST) $(QUICK)

# All that CI runs after `make test`. Guests often wait, so more run at once than there are processors.
# The builds come first, or make would start the long test of the whole node last.
BUILT = $(addprefix -o ,lab clients cluster-programs sidecars image released-image e2e-suite)
test-all: lab clients cluster-programs
	@$(MAKE) --no-print-directory -j3 -O -o lab -o cluster-programs released-image sidecars e2e-suite test-bare
	@$(MAKE) --no-print-directory -j3 -O -k $(BUILT) FOCUS='$(SAMPLE)' BY_TURNS='$(SAMPLED)' \
		test-lab-rest test-cluster-whole test-host-and-release test-cluster-nodes test-older-lvm test-e2e-mirror \
		test-systemd

test-lab-rest: lab clients
	$(SAMPLED) $(LAB_PYTEST) tests/lab $(addprefix --ignore=,$(QUICK))

# Both build the package in the checkout, so they take turns. Nor may images be pruned during a release.
test-host-and-release: test-host released-image
	@$(BUILD) release

test-unit: .venv/installed
	.venv/bin/pytest -q tests/unit

# Tests that run outside the lab and boot it, or build the package.
test-host: lab
	.venv/bin/pytest -q tests/host

test-lab: lab clients
	$(LAB_PYTEST) tests/lab

# The tests that are marked `everywhere`, on the older LVM and kernel, and without udev. And those that need systemd.
test-variants: lab
	@$(MAKE) --no-print-directory -j2 -O test-older-lvm test-bare test-systemd

test-older-lvm: lab
	HEADROOM_LAB_LVM=2.03.16 HEADROOM_LAB_KERNEL=$${HEADROOM_LAB_KERNEL:-uml-stable} $(LAB) $(PYTEST) -m everywhere tests/lab

test-bare: lab
	HEADROOM_LAB_PROFILE=bare $(LAB) $(PYTEST) -m everywhere tests/lab

test-systemd: lab
	$(BY_TURNS) HEADROOM_LAB_PROFILE=systemd $(LAB) $(PYTEST) tests/lab/test_systemd.py

# Every file that has a long form, as pieces: test-faults-crashes is test_crashes.py. ONLY is an expression for
# pytest's -k. A second run of the same source leaves out what has passed.
THOROUGH = $(shell grep -liw -e thorough -e HEADROOM_THOROUGH tests/lab/test_*.py)
FAULTS = $(patsubst tests/lab/test_%.py,test-faults-%,$(THOROUGH))
LONG_FORM = HEADROOM_THOROUGH=1 HEADROOM_RESUME=1
.PHONY: $(FAULTS) test-faults-power_cut

test-faults: $(FAULTS) test-faults-power_cut

$(FAULTS): test-faults-%: lab
	$(LONG_FORM) $(LAB) --timeout 86400 --shards $(SHARDS) $(PYTEST) tests/lab/test_$*.py -k '$(ONLY)'

test-faults-power_cut: lab
	$(LONG_FORM) .venv/bin/pytest -qs tests/host/test_power_cut.py

# Each pair keeps two processors busy.
test-cluster: cluster-programs
	@$(MAKE) --no-print-directory -j2 -O -o cluster-programs sidecars released-image
	@$(MAKE) --no-print-directory -j2 -O -k -o cluster-programs -o sidecars -o image -o released-image \
		test-cluster-nodes test-cluster-whole

test-cluster-nodes: cluster-programs sidecars
	$(CLUSTER_PYTEST) tests/cluster --ignore=tests/cluster/test_whole_node.py

test-cluster-whole: cluster-programs sidecars released-image
	$(CLUSTER) env HEADROOM_TURN=$(HEADROOM_TURN) $(PYTEST) --exitfirst tests/cluster/test_whole_node.py

# Kubernetes' own storage suite. FOCUS is a regular expression for the names of the tests. A second run of the
# same source leaves out what has passed.
test-e2e: cluster-programs
	@$(MAKE) --no-print-directory -j2 -O -o cluster-programs e2e-suite sidecars image
	@$(MAKE) --no-print-directory -j2 -k -o cluster-programs -o e2e-suite -o sidecars -o image test-e2e-mirror test-e2e-thin

test-e2e-mirror test-e2e-thin: test-e2e-%: cluster-programs e2e-suite sidecars image
	$(CLUSTER) python -m tests.cluster.e2e $* --focus '$(FOCUS)'

e2e-suite: cluster-programs
	@tests/cluster/setup.sh e2e

bench-cluster: cluster-programs sidecars
	@tests/lab/setup.sh peers
	.venv/bin/python -m tests.bench.ledger
	$(CLUSTER) python -m tests.bench.burst
	$(CLUSTER) python -m tests.bench.claims
	$(CLUSTER) python -m tests.bench.fleet

cluster-programs: lab
	@tests/cluster/setup.sh programs

sidecars:
	@tests/cluster/setup.sh sidecars

# For the tests, on a base that is bootstrapped here. The build's mounts and processes end with it.
image: cluster-programs
	@$(BUILD) image

released-image: image
	@$(BUILD) released

# The wheel, the image and the chart, in dist/. BASE may name another Debian 13 image, and BUILDAH add options.
BUILDAH ?= buildah
VERSION = $(shell $(PYTHON) -c 'import csi_driver; print(csi_driver.VERSION)')
release: cluster-programs
	rm -f dist/headroom*
	.venv/bin/python -m build --outdir dist .
	.lab/kubernetes/bin/helm package charts/headroom --version $(VERSION) --app-version $(VERSION) --destination dist
	$(AS_ROOT) $(BUILDAH) build --layers $(if $(BASE),--build-arg BASE=$(BASE)) \
		--label org.opencontainers.image.version=$(VERSION) --tag headroom-csi:$(VERSION) .
	$(AS_ROOT) $(BUILDAH) push headroom-csi:$(VERSION) docker-archive:dist/headroom-csi-$(VERSION).tar:headroom-csi:$(VERSION)
	.venv/bin/python -m tests.cluster.check_release

test-release: image
	@$(BUILD) release

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

proto: .venv/installed
	.venv/bin/python -m grpc_tools.protoc -I. --python_out=. --grpc_python_out=. \
		--mypy_out=quiet:. --mypy_grpc_out=quiet:. csi_proto/csi.proto

# On the host's own disk, the same `dd` can take twice as long from one run to the next.
IN_MEMORY = HEADROOM_LAB_DISK_DIR=/dev/shm
bench: export HEADROOM_LAB_DISK_MIB = 20000
bench: lab clients
	@tests/lab/setup.sh peers
	$(AS_ROOT) .venv/bin/python -m tests.bench.calls
	$(AS_ROOT) .venv/bin/python -m tests.bench.shares
	$(LAB) python -m tests.bench.active
	$(LAB) python -m tests.bench.crowd
	.venv/bin/python -m tests.bench.planning
	.venv/bin/python -m tests.bench.spawning
	$(IN_MEMORY) $(LAB) python -m tests.bench.copying
	$(IN_MEMORY) HEADROOM_LAB_DISK_MIB=300000 $(LAB) python -m tests.bench.mirrors
	$(IN_MEMORY) HEADROOM_LAB_DISK_MIB=30000 $(LAB) python -m tests.bench.yielding
	$(IN_MEMORY) $(LAB) python -m tests.bench.throughput
	$(LAB) python -m tests.bench.encryption
	$(LAB) python -m tests.bench.ceilings
	HEADROOM_LAB_PROFILE=bare $(LAB) python -m tests.bench.pacing

picture: lab
	$(LAB) python -m tests.lab.picture >docs/explain.svg

schemas: .venv/installed
	for each in config info; do headroom schema $$each >docs/schemas/$$each.json; done

lab: .venv/installed
	@tests/lab/setup.sh lab

clients:
	@tests/lab/setup.sh clients

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable '.[dev]'
	@touch $@
