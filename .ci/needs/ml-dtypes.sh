# The reference for conversions to and from FP8.
install() {
  once from_pypi ml-dtypes ml_dtypes==0.5.3 numpy==2.3.4
}

environment() {
  echo SHOAL_TEST_ML_DTYPES="$tools/ml-dtypes/bin/python"
}
