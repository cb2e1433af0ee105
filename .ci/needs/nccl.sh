# NCCL itself, whose header and library Shoal's are checked against. Nothing in it is run.
install() {
  once from_pypi nccl-package nvidia-nccl-cu13==2.32.3
}

environment() {
  echo SHOAL_TEST_NCCL="$(echo "$tools"/nccl-package/lib/python3*/site-packages/nvidia/nccl)"
}
