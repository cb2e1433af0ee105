package config

// Topology holds the settings that describe the machine.
type Topology struct{}

var topologySettings = []setting{}
