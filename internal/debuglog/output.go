package debuglog

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// output holds the process's log files, which stay open: every communicator adds to the same one.
var output = struct {
	sync.Mutex
	files     map[string]*os.File // by pattern; nil for one that cannot be written
	announced map[string]bool
}{
	// Opening these by name would empty the file that they are redirected to.
	files:     map[string]*os.File{"/dev/stdout": os.Stdout, "/dev/stderr": os.Stderr},
	announced: map[string]bool{},
}

var hostname = sync.OnceValue(func() string {
	name, _ := os.Hostname()
	short, _, _ := strings.Cut(name, ".")
	return short
})

func (h *Handler) write(text string) error {
	output.Lock()
	defer output.Unlock()
	to := h.options.Stream
	if pattern := h.options.File; pattern != "" {
		file, tried := output.files[pattern]
		if !tried {
			var err error
			// Appending keeps lines whole when ranks share a file.
			file, err = os.OpenFile(expand(pattern), os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o666)
			if output.files[pattern] = file; err != nil {
				text = fmt.Sprintf("NCCL WARN the log comes here, because NCCL_DEBUG_FILE cannot be written: %v\n%s", err, text)
			}
		}
		if file != nil {
			to = file
		}
	}
	if file, ok := to.(*os.File); ok {
		to = descriptor(file.Fd())
	}
	_, err := io.WriteString(to, text)
	return err
}

// descriptor is a file without package os, which ends the process if a standard stream has lost its reader, even
// where the program ignores SIGPIPE.
type descriptor int

func (fd descriptor) Write(text []byte) (int, error) { return unix.Write(int(fd), text) }

func expand(pattern string) string {
	return strings.NewReplacer("%%", "%", "%h", hostname(), "%p", strconv.Itoa(os.Getpid())).Replace(pattern)
}
