package hip

import (
	"bufio"
	"compress/gzip"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"
)

// linux is what the kernel offers for GPUDirect.
type linux struct {
	peerMemory bool
	// sharesInPlace says that it is known to be built to let an adapter use a dma-buf where it lies on a GPU.
	sharesInPlace bool
}

// thisKernel looks once, because the list of symbols takes long to read.
var thisKernel = sync.OnceValue(func() linux { return examineLinux(os.DirFS("/")) })

func examineLinux(root fs.FS) linux {
	// The module's place depends on whose RDMA drivers the kernel has. Ubuntu's own have the interface, but no folder.
	hasModule := slices.ContainsFunc([]string{"sys/kernel/mm", "sys/kernel", "sys"}, func(folder string) bool {
		_, err := fs.Stat(root, folder+"/memory_peers/amdkfd/version")
		return err == nil
	})
	text, _ := fs.ReadFile(root, "proc/sys/kernel/osrelease") // without it, only /proc has the options
	release := strings.TrimSpace(string(text))
	return linux{
		peerMemory: hasModule || hasWords(root, "proc/kallsyms", "ib_register_peer_memory_client"),
		sharesInPlace: slices.ContainsFunc([]string{"proc/config.gz", "boot/config-" + release, "lib/modules/" + release + "/config"}, func(name string) bool {
			return hasWords(root, name, "CONFIG_DMABUF_MOVE_NOTIFY=y", "CONFIG_PCI_P2PDMA=y")
		}),
	}
}

// hasWords reports whether a file can be read, and has them all.
func hasWords(root fs.FS, name string, words ...string) bool {
	file, err := root.Open(name)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }() // it is only read
	var text io.Reader = file
	if strings.HasSuffix(name, ".gz") {
		if text, err = gzip.NewReader(file); err != nil {
			return false
		}
	}
	scanner := bufio.NewScanner(text)
	for scanner.Split(bufio.ScanWords); len(words) > 0 && scanner.Scan(); {
		words = slices.DeleteFunc(words, func(word string) bool { return word == string(scanner.Bytes()) })
	}
	return len(words) == 0
}
