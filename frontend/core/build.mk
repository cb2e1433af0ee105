# A C front end compiles LOADER in, and depends on LOADER_FILES and CORE.
CORE := build/lib/libshoal-core.so
LOADER := frontend/core/loader/loader.c
LOADER_FILES := $(LOADER) frontend/core/loader/loader.h frontend/core/core.h
FRONTEND_CFLAGS := -std=gnu11 -O2 -Wall -Wextra -fPIC -shared -pthread -fvisibility=hidden -Ifrontend/core/loader

.PHONY: $(CORE)
all: $(CORE)

# Signal handlers need goroutine stacks that do not shrink (see entry.c), and SIGURG stays the program's own.
CORE_RUNTIME := -X runtime.godebugDefault=gcshrinkstackoff=1,asyncpreemptoff=1

# Go decides whether it is stale. Its runtime cannot be unloaded.
$(CORE):
	CGO_ENABLED=1 go build -buildmode=c-shared $(CORE_FLAGS) \
		-ldflags '$(CORE_RUNTIME) -extldflags "-Wl,-soname,$(@F)"' -o $@ ./frontend/core
	@rm -f $(basename $@).h
