# Compilers, network namespaces, UCX, arm64 emulation, Slurm, the test runner and NVRTC.
install() {
  from_debian g++ make python3-venv iproute2 nftables libucx-dev qemu-user slurmctld slurmd slurm-client
  once from_go gotestsum gotest.tools/gotestsum@v1.13.0
  once from_pypi nvrtc nvidia-cuda-nvrtc==13.0.88
}

environment() {
  echo SHOAL_NVRTC="$(echo "$tools"/nvrtc/lib/python3*/site-packages/nvidia/cu13/lib/libnvrtc.so.13)"
}
