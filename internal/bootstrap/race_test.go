//go:build race

package bootstrap

const raceDetector = true
