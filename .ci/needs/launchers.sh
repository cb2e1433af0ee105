install() {
  once from_conda openmpi openmpi=5.0.11
  once from_conda openmpi4 openmpi=4.1.6
  once from_conda mpich mpich=5.0.2
  once from_conda torch pytorch-cpu=2.14.1 python=3.13
  # The first start reads and compiles all of PyTorch, which could outlast a test's deadline.
  "$tools/torch/bin/torchrun" --help >/dev/null
}

environment() {
  echo SHOAL_TEST_OPENMPI="$tools/openmpi/bin/mpirun"
  echo SHOAL_TEST_OPENMPI4="$tools/openmpi4/bin/mpirun"
  echo SHOAL_TEST_HYDRA="$tools/mpich/bin/mpiexec"
  echo SHOAL_TEST_TORCHRUN="$tools/torch/bin/torchrun"
}
