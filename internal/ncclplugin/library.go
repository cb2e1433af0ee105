// Package ncclplugin has what all kinds of NCCL's and RCCL's plugins need: their files' names, and a logger.
package ncclplugin

import (
	"errors"
	"io/fs"
	"strings"

	"github.com/shoal/shoal/internal/dl"
)

// Open finds a plugin of a kind, such as "net", as NCCL does: the name is a file's, or else stands for
// libnccl-KIND-NAME.so or RCCL's twin of that. The error is fs.ErrNotExist if there is no such file.
func Open(kind, name string) (*dl.Library, error) {
	if strings.EqualFold(name, "STATIC_PLUGIN") {
		return dl.Open("") // the program itself
	}
	library, err := dl.Open(name)
	if err == nil || strings.Contains(name, "/") || strings.HasPrefix(name, "lib") && strings.HasSuffix(name, ".so") {
		return library, err
	}
	library, err = dl.Open("libnccl-" + kind + "-" + name + ".so")
	if err == nil {
		return library, nil
	}
	// A file that is there but does not load has the more useful error.
	library, amdErr := dl.Open("librccl-" + kind + "-" + name + ".so")
	if amdErr == nil || errors.Is(err, fs.ErrNotExist) && !errors.Is(amdErr, fs.ErrNotExist) {
		return library, amdErr
	}
	return nil, err
}
