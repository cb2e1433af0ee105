package config

// Compression holds the settings of low-precision collectives.
type Compression struct{}

var compressionSettings = []setting{}
