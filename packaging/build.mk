# Not /usr/local, where these libraries would take the place of NCCL for every program.
PREFIX ?= /opt/shoal
VERSION := $(shell cat internal/version/VERSION)
DIST_DIR ?= build/dist
DIST_NAME = shoal-$(VERSION)-linux-$(shell go env GOARCH)
# The GPUs that the archive and the wheel carry compiled kernels for, as shoal compile --target takes them.
KERNELS ?= usual
KERNEL_DIR ?= build/lib/shoal-kernels
PYTHON ?= python3
# Pythons for whose PyTorch the wheel carries the backend, compiled.
TORCH_PYTHONS ?=

.PHONY: install kernels dist wheel

# Kernels of an earlier source would never be used, but they would be packaged.
all: build/obj/kernel-source
build/obj/kernel-source: $(wildcard internal/engine/gpu/kernels/*.cu*) internal/device/cuda/nvrtc.go internal/device/hip/hiprtc.go
	rm -rf build/lib/shoal-kernels
	@mkdir -p $(@D) && touch $@

# Each run adds what its compilers can build. With the GPUs hidden, this machine's driver limits nothing.
kernels: all
	$(if $(KERNELS),CUDA_VISIBLE_DEVICES= build/bin/shoal compile --target $(KERNELS) --output "$(KERNEL_DIR)" || \
		{ echo "to package Shoal without compiled kernels: add KERNELS= to this command" >&2; exit 1; })

install: all
	packaging/install build "$(DESTDIR)$(PREFIX)" $(VERSION) "$(KERNEL_DIR)"

dist: kernels
	rm -rf "$(DIST_DIR)/$(DIST_NAME)"
	packaging/install build "$(DIST_DIR)/$(DIST_NAME)" $(VERSION) "$(KERNEL_DIR)"
	tar -C "$(DIST_DIR)" --owner=0 --group=0 --sort=name -czf "$(DIST_DIR)/$(DIST_NAME).tar.gz" $(DIST_NAME)
	rm -rf "$(DIST_DIR)/$(DIST_NAME)"

wheel: kernels
	$(if $(TORCH_PYTHONS),rm -rf build/lib/extensions)
	for python in $(TORCH_PYTHONS); do PYTHONPATH=python $$python -m shoal.torch || exit; done
	SHOAL_KERNEL_DIR="$(KERNEL_DIR)" SHOAL_CARRY_EXTENSIONS="$(TORCH_PYTHONS)" \
		$(PYTHON) -m pip wheel --no-deps --wheel-dir "$(DIST_DIR)" .
