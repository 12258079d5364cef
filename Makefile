PYTHON ?= python3
MINIO ?= minio
TORCH ?= latest
TORCH_PYTHON ?= $(PYTHON)
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder
ON_VLLM := tests/engines/isolated .venv-vllm python -m pytest --noconftest
BIN := .venv/bin
READY := .venv/.ready
KERNEL := store/meshstore_core/copying/_kernel.c
COMPILE = $(CC) -std=c11 -Wall -Wextra -Wconversion -Wshadow -Werror \
	-isystem "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"

.PHONY: demo docs test test-unit test-programs test-clusters test-minio test-nixl test-sanitized \
	test-clusters-quick test-torch test-vllm test-vllm-quick test-aarch64 lint dist bench soak constraints

demo: $(READY)
	$(BIN)/python examples/reshard.py

test: $(READY)
	$(BIN)/python -m pytest $(PARALLEL) --ignore tests/programs $(ARGS)

# Whole programs: the examples, the manual's, training jobs that are killed, and the benchmark.
test-programs: $(READY)
	$(BIN)/python -m pytest $(PARALLEL) tests/programs $(ARGS)

# The tests that start no process.
test-unit: $(READY)
	$(BIN)/python -m pytest $(PARALLEL) tests/unit $(ARGS)

docs: $(READY)
	$(BIN)/mkdocs build --strict

# Launchers and networks, on namespaces; then the tests of several hosts on IPv6.
test-clusters: $(READY)
	$(BIN)/python -m pytest tests/hosts/clusters.py $(ARGS)
	MESHSTORE_TEST_IPV6=1 $(BIN)/python -m pytest $(PARALLEL) $(ARGS) \
		tests/hosts/clusters.py tests/hosts/test_hosts.py tests/hosts/test_torchrun.py tests/hosts/test_lost_host.py

test-clusters-quick: $(READY)
	$(BIN)/python -m pytest tests/hosts/clusters.py -k "srun or behind_nat or (restarts and kill)" $(ARGS)

# The tests that `make test` runs on each of the other transports, on NIXL over UCX's TCP.
test-nixl: $(READY)
	MESHSTORE_TEST_TRANSPORTS=NIXL $(BIN)/python -m pytest $(PARALLEL) -k NIXL \
		--ignore tests/faults/test_nixl.py $(ARGS)

# The tests of object storage, against a real MinIO in place of moto.
test-minio: $(READY)
	MESHSTORE_TEST_MINIO=$(MINIO) $(BIN)/python -m pytest $(PARALLEL) $(ARGS) \
		tests/store/test_checkpoint_buckets.py tests/store/test_checkpoint_series.py \
		tests/store/test_bucket_access.py tests/store/test_storage.py \
		tests/programs/test_killed_training.py -k "not (killed_run and not s3)"

# On another release of torch, in an environment of its own: make test-torch TORCH=2.11
test-torch: $(READY)
	PYTHON=$(TORCH_PYTHON) .ci/test-torch $(TORCH) $(PARALLEL) $(ARGS)

# The kernel's tests, on a copy of its package that is built with the sanitizers.
test-sanitized: $(READY)
	rm -rf build/sanitized && mkdir -p build/sanitized && cp -r store/meshstore_core build/sanitized
	$(COMPILE) -O1 -g -shared -fPIC -fsanitize=address,undefined -fno-sanitize-recover=all \
		$(KERNEL) -o build/sanitized/meshstore_core/copying/_kernel.abi3.so
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 \
		PYTHONPATH=build/sanitized $(BIN)/python -m pytest --noconftest --capture=sys \
		tests/unit/test_kernel.py tests/unit/test_tls_transport.py

# Against a real vLLM, in an environment of its own. It takes about 15 minutes.
test-vllm: test-vllm-quick
	$(ON_VLLM) tests/engines/vllm_checks.py tests/engines/trl_checks.py $(ARGS)

# One engine, inside the tests' process, and vLLM's model classes.
test-vllm-quick: .venv-vllm/.ready
	$(ON_VLLM) tests/engines/quick_checks.py

.venv-vllm/.ready: pyproject.toml tests/engines/build-env $(KERNEL)
	PYTHON=$(PYTHON) tests/engines/build-env .venv-vllm
	touch $@

lint: $(READY)
	$(COMPILE) -O2 -c $(KERNEL) -o /dev/null
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The sdist, and the wheels for x86_64 and aarch64.
dist:
	rm -rf dist
	PYTHON=$(PYTHON) .ci/build-dist

# The kernel's tests, on the aarch64 wheel under qemu.
test-aarch64: dist
	.ci/test-aarch64

bench: $(READY)
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt ray
	$(BIN)/meshstore bench $(ARGS)

soak: $(READY)
	$(BIN)/python benchmarks/soak $(ARGS)

constraints: $(READY)
	sed -i '2,$$d' constraints.txt
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu//' >> constraints.txt

$(READY): pyproject.toml setup.py constraints.txt $(KERNEL)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -q store actors benchmarks
	touch $@
