// Gendocs rewrites the table of settings in the Markdown page that it is given.
package main

import (
	"log"
	"os"

	"github.com/shoal/shoal/internal/config"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: gendocs PAGE")
	}
	if err := rewrite(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func rewrite(name string) error {
	old, err := os.ReadFile(name)
	if err != nil {
		return err
	}
	page, err := config.WithTable(string(old))
	if err != nil {
		return err
	}
	return os.WriteFile(name, []byte(page), 0o644)
}
