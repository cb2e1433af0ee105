# Folder for the pinned linters and launchers that .ci/install fetches.
export SHOAL_TOOLS ?= $(CURDIR)/build/tools

# One package at a time: many tests spin or measure time.
GO_TEST ?= go test
TEST_FLAGS ?= -p 1 -timeout 30m

.PHONY: all build/bin/shoal test lint format generate clean

all: build/bin/shoal

build/bin/shoal:
	go build -o $@ ./cmd/shoal

# Each front end adds its libraries to "all".
include $(wildcard frontend/*/build.mk packaging/build.mk)

test:
	$(GO_TEST) $(TEST_FLAGS) ./...

lint:
	.ci/lint

format:
	.ci/lint --format

generate:
	go generate ./...

clean:
	rm -rf build/bin build/lib build/obj build/include
