all: build/lib/libshoal-python.so

build/lib/libshoal-python.so: frontend/python/bridge.c $(LOADER_FILES) | $(CORE)
	$(CC) $(FRONTEND_CFLAGS) -o $@ $< $(LOADER) -ldl
