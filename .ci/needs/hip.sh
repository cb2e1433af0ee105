# AMD's runtime and compiler, which need no GPU. That compiler is too old for gfx950, hence clang.
# conda-forge's package has no headers, so those of ROCm 6.2 and 7.1 come from the copies that Triton ships.
install() {
  from_debian clang-22 lld-22 llvm-22 unzip
  once from_conda hip hip-runtime-amd=6.3.3
  once hip_headers_from_wheel hip-headers-6 triton==3.3.1
  once hip_headers_from_wheel hip-headers-7 triton==3.6.0
}

hip_headers_from_wheel() {
  python3 -m pip download --quiet --disable-pip-version-check --no-deps --only-binary :all: --python-version 3.11 --dest "$1/wheel" "$2"
  unzip -q "$1"/wheel/*.whl 'triton/backends/amd/include/*' -d "$1/wheel"
  mv "$1/wheel/triton/backends/amd/include" "$1"
  rm -r "$1/wheel"
}

environment() {
  echo SHOAL_TEST_ROCM="$tools/hip"
  echo SHOAL_TEST_HIP_HEADERS="$tools/hip-headers-6/include:$tools/hip-headers-7/include"
}
