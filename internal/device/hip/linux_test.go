package hip

import (
	"compress/gzip"
	"strings"
	"testing"
	"testing/fstest"
)

func TestWhatLinuxOffersForGPUDirect(t *testing.T) {
	const options = "CONFIG_PCI_P2PDMA=y\nCONFIG_DMABUF_MOVE_NOTIFY=y\n"
	var packed strings.Builder
	packer := gzip.NewWriter(&packed)
	if _, err := packer.Write([]byte(options)); err != nil || packer.Close() != nil {
		t.Fatal("cannot pack the options")
	}
	for _, c := range []struct {
		file, text string
		want       linux
	}{
		{"proc/kallsyms", "0 T ib_register_client\t[ib_core]\n", linux{}},
		{"proc/kallsyms", "0 t ib_register_peer_memory_client\t[ib_uverbs]\n", linux{peerMemory: true}},
		{"sys/kernel/memory_peers/amdkfd/version", "1.0", linux{peerMemory: true}},
		{"boot/config-6.8.0", options, linux{sharesInPlace: true}},
		{"boot/config-5.4.0", options, linux{}},
		{"boot/config-6.8.0", "CONFIG_PCI_P2PDMA=y\n# CONFIG_DMABUF_MOVE_NOTIFY is not set\n", linux{}},
		{"proc/config.gz", packed.String(), linux{sharesInPlace: true}},
	} {
		root := fstest.MapFS{"proc/sys/kernel/osrelease": {Data: []byte("6.8.0\n")}, c.file: {Data: []byte(c.text)}}
		if got := examineLinux(root); got != c.want {
			t.Errorf("%s with %q gave %+v", c.file, c.text, got)
		}
	}
}
