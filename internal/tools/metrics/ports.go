package metrics

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"github.com/shoal/shoal/internal/health"
)

var (
	portUp     = gauge("adapter_up", "1 if the port is active.", "adapter", "port")
	portErrors = counter("adapter_errors", "Errors that the port has counted.", "adapter", "port", "kind")
	portBytes  = map[string]family{
		"port_xmit_data": counter("adapter_sent_bytes", "Bytes that the port has sent, for any program.", "adapter", "port"),
		"port_rcv_data":  counter("adapter_received_bytes", "Bytes that the port has received, for any program.", "adapter", "port"),
	}
	errorCounters = []string{"link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors", "port_xmit_discards"}
)

// putPort gives what the kernel knows of an RDMA port. Unlike a rank's own counters, these cover what GPUs send.
func (s sink) putPort(sysfs string, adapter health.Adapter) {
	const active, bytesPerWord = 4, 4
	if !filepath.IsLocal(adapter.Name) {
		return
	}
	port := strconv.Itoa(adapter.Port)
	read := func(file string) (number uint64, ok bool) {
		text, _ := os.ReadFile(filepath.Join(sysfs, "class/infiniband", adapter.Name, "ports", port, file)) // not every driver has it
		_, err := fmt.Sscanf(string(text), "%d", &number)
		return number, err == nil
	}
	if state, ok := read("state"); ok && state == active {
		s.put(portUp, 1, adapter.Name, port)
	} else if ok {
		s.put(portUp, 0, adapter.Name, port)
	}
	for file, f := range portBytes {
		if words, ok := read("counters/" + file); ok {
			s.put(f, bytesPerWord*float64(words), adapter.Name, port)
		}
	}
	for _, kind := range errorCounters {
		if count, ok := read("counters/" + kind); ok {
			s.put(portErrors, float64(count), adapter.Name, port, kind)
		}
	}
}
