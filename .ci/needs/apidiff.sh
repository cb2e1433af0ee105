install() {
  once from_go apidiff golang.org/x/exp/cmd/apidiff@v0.0.0-20261211212107-2c960c75c82f
}
