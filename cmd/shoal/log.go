package main

import (
	"os"

	"github.com/shoal/shoal/internal/config"
)

// NCCL_DEBUG would otherwise put its lines among the tables and the JSON.
func init() { config.Stdout = os.Stderr }
