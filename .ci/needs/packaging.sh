install() {
  from_debian pkgconf
}

environment() {
  :
}
