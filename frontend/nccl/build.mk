# The two libraries differ in their SONAME, and in RCCL's one C++ function.
NCCL_SOURCES := $(filter-out %/rccl_dump.c,$(wildcard frontend/nccl/src/*.c))
NCCL_HEADERS := $(wildcard frontend/nccl/include/*.h frontend/nccl/include/*/*.h)
NCCL_OBJECTS := $(patsubst %.c,build/obj/nccl/%.o,$(NCCL_SOURCES) $(LOADER))

.PHONY: nccl
all: nccl
nccl: $(CORE) build/lib/libnccl.so build/lib/librccl.so $(NCCL_HEADERS:frontend/nccl/%=build/%)

build/obj/nccl/%.o: %.c $(wildcard frontend/nccl/src/*.h) $(NCCL_HEADERS) $(LOADER_FILES) frontend/nccl/build.mk
	@mkdir -p $(@D)
	$(CC) $(filter-out -shared,$(FRONTEND_CFLAGS)) $(CFLAGS) -c -o $@ $<

# A process may load both, and each must call its own functions. Threads of theirs may outlive a dlclose.
build/lib/libnccl.so.2 build/lib/librccl.so.1: $(NCCL_OBJECTS)
	@mkdir -p $(@D)
	$(CC) $(FRONTEND_CFLAGS) $(LDFLAGS) -Wl,-soname,$(@F),-Bsymbolic,-z,nodelete,-z,defs -static-libgcc -o $@ $^ -ldl
build/lib/librccl.so.1: build/obj/nccl/frontend/nccl/src/rccl_dump.o

build/lib/libnccl.so: build/lib/libnccl.so.2
build/lib/librccl.so: build/lib/librccl.so.1
build/lib/libnccl.so build/lib/librccl.so:
	ln -sf $(<F) $@

build/include/%.h: frontend/nccl/include/%.h
	install -D -m 644 $< $@
