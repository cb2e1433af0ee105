# What builds the Python package. PyTorch comes with the launchers.
install() {
  once from_pypi hatchling hatchling==1.33.0
}

environment() {
  echo SHOAL_TEST_BUILD_PYTHON="$tools/hatchling/bin/python"
}
