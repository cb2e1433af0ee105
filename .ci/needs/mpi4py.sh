# One wheel serves both MPIs of launchers.sh: it picks its extension by the library that it finds.
install() {
  once from_pypi mpi4py mpi4py==4.1.2
}

environment() {
  echo SHOAL_TEST_MPI4PY="$tools/mpi4py/bin/python"
}
