MPICC ?= mpicc
MPI_LIBRARY ?= build/lib/libshoal-mpi.so

# A preloaded library has to find its MPI by itself, and not every wrapper records where that is.
MPI_RPATH = $(patsubst -L%,-Xlinker -rpath=%,$(filter -L%,$(shell $(MPI_WRAPPER) -show 2>/dev/null)))
# A packaged wrapper may name a compiler that only its packager had.
MPI_WRAPPER = MPICH_CC="$${MPICH_CC:-$(CC)}" OMPI_CC="$${OMPI_CC:-$(CC)}" $(MPICC)

# It is built every time, because MPICC may name another MPI than before.
.PHONY: mpi
mpi: $(CORE)
	@command -v $(firstword $(MPICC)) >/dev/null || \
		{ echo "there is no $(MPICC): name your MPI's C compiler, as in make mpi MPICC=/usr/bin/mpicc" >&2; exit 1; }
	@mkdir -p $(dir $(MPI_LIBRARY))
	$(MPI_WRAPPER) $(FRONTEND_CFLAGS) $(CFLAGS) -o $(MPI_LIBRARY) frontend/mpi/*.c $(LOADER) $(MPI_RPATH) $(LDFLAGS) -ldl
