install() {
  once from_conda prometheus prometheus=2.34.0
}

environment() {
  echo SHOAL_TEST_PROMETHEUS="$tools/prometheus/bin/prometheus"
}
