# Not /usr/local, where these libraries would take the place of NCCL for every program.
PREFIX ?= /opt/shoal
VERSION := $(shell cat internal/version/VERSION)
DIST_DIR ?= build/dist
DIST_NAME = shoal-$(VERSION)-linux-$(shell go env GOARCH)

.PHONY: install dist

install: all
	packaging/install build "$(DESTDIR)$(PREFIX)" $(VERSION)

dist: all
	rm -rf "$(DIST_DIR)/$(DIST_NAME)"
	packaging/install build "$(DIST_DIR)/$(DIST_NAME)" $(VERSION)
	tar -C "$(DIST_DIR)" --owner=0 --group=0 --sort=name -czf "$(DIST_DIR)/$(DIST_NAME).tar.gz" $(DIST_NAME)
	rm -rf "$(DIST_DIR)/$(DIST_NAME)"
