version: "2"

run:
  allow-parallel-runners: true
  build-tags: [shoal_wrap]

linters:
  default: standard
  enable:
    - asciicheck
    - bidichk
    - copyloopvar
    - durationcheck
    - errorlint
    - exptostd
    - gocheckcompilerdirectives
    - gocognit
    - gocritic
    - intrange
    - mirror
    - misspell
    - modernize
    - nilerr
    - nilnesserr
    - nolintlint
    - nosprintfhostport
    - reassign
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - usetesting
    - wastedassign
  settings:
    gocognit:
      min-complexity: 40
    gocritic:
      # Tables of parser tests have odd keys on purpose.
      disabled-checks: [mapKey]
    govet:
      enable: [nilness, unusedwrite]
    modernize:
      # Adding strings reads better, and no hot path builds text.
      disable: [stringsbuilder]
    nolintlint:
      require-explanation: true
      require-specific: true
    usetesting:
      # A test's context has ended by the time its cleanups run.
      context-background: false
  exclusions:
    presets: [std-error-handling]
    rules:
      # Only the public API must document every name.
      - path: internal/
        linters: [revive]
        text: "^exported: exported .* should have comment"
      # The core's exports have the names that C knows them by.
      - path: frontend/core/
        linters: [revive, staticcheck]
        text: "underscores"

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/shoal/shoal]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
