install() {
  local golangci=2.12.2
  if command -v micromamba >/dev/null; then
    once from_conda golangci "golangci-lint=$golangci"
  else # the same program, but it takes minutes to compile
    once from_go golangci "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$golangci"
  fi
  once from_pypi linters clang-format==23.1.5 ruff==0.17.8 mypy==2.5.0
}
