//go:build !race

package bootstrap

const raceDetector = false
