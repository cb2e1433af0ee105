TUNER := build/lib/libnccl-tuner-shoal.so
TUNER_SOURCES := frontend/tuner/src/tuner.c frontend/tuner/src/host.c

all: $(TUNER)

$(TUNER): $(TUNER_SOURCES) frontend/tuner/src/host.h frontend/core/tuner.h $(LOADER_FILES) | $(CORE)
	$(CC) $(FRONTEND_CFLAGS) -Wl,-soname,$(@F) -o $@ $(TUNER_SOURCES) $(LOADER) -ldl
