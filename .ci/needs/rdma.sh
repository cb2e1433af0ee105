# An emulated machine with Soft-RoCE, in which real verbs run. Debian's UCX does not connect there, hence conda-forge's.
install() {
  from_debian qemu-system-x86 busybox-static kmod iproute2 ibverbs-providers libibverbs-dev
  once guest_kernel rdma-guest virtio_pci 9pnet_virtio 9p veth crc32_generic ib_uverbs rdma_rxe
  once from_conda ucx ucx=1.22.0
}

# Unpacks Debian's kernel without installing it, and keeps the named modules, numbered in the order in which they load.
guest_kernel() {
  local folder=$1 unpacked=$1/unpacked package release module n=10
  shift
  mkdir -p "$unpacked" "$folder/modules"
  package=$(apt-cache show --no-all-versions linux-image-amd64 | grep -oP '^Depends: \Klinux-image-\S+')
  release=${package#linux-image-}
  (cd "$folder" && apt-get download -qq "$package" && dpkg-deb --extract ./*.deb "$unpacked" && rm ./*.deb)
  depmod --basedir "$unpacked" "$release"
  for module in $(modprobe --dirname "$unpacked" --set-version "$release" --show-depends --all "$@" | grep -oP '^insmod \K\S+'); do
    [[ ! -e $module ]] || mv "$module" "$folder/modules/$((n++))-${module##*/}"
  done
  mv "$unpacked/boot/vmlinuz-$release" "$folder/kernel"
  rm -r "$unpacked"
}

environment() {
  echo SHOAL_TEST_RDMA_GUEST="$tools/rdma-guest"
  echo SHOAL_TEST_RDMA_UCX="$tools/ucx/lib/libucp.so.0"
}
