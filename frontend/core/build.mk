# A C front end compiles LOADER in, and depends on LOADER_FILES and CORE.
CORE := build/lib/libshoal-core.so
LOADER := frontend/core/loader/loader.c
LOADER_FILES := $(LOADER) frontend/core/loader/loader.h frontend/core/core.h
FRONTEND_CFLAGS := -std=gnu11 -O2 -Wall -Wextra -fPIC -shared -pthread -fvisibility=hidden -Ifrontend/core/loader

.PHONY: $(CORE)
all: $(CORE)

# Go decides whether it is stale. Its runtime cannot be unloaded.
$(CORE):
	CGO_ENABLED=1 go build -buildmode=c-shared -ldflags '-extldflags "-Wl,-soname,$(@F)"' -o $@ ./frontend/core
	@rm -f $(basename $@).h
