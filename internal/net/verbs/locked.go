package verbs

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// CheckLockLimit returns an error, which names the port, unless ulimit -l lets adapters pin that much memory.
func (p Port) CheckLockLimit(bytes uint64) error {
	if limit, limited := lockLimit(); limited && limit < bytes {
		return p.failure(fmt.Errorf("it may need to register %d MiB", bytes>>20), raiseLockLimit(limit))
	}
	return nil
}

// lockLimit returns how much memory adapters may pin for this process, if it has a limit.
func lockLimit() (bytes uint64, limited bool) {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return 0, false
	}
	return limit.Cur, limit.Cur != unix.RLIM_INFINITY && !aboveLockLimit()
}

// aboveLockLimit reports whether the process has CAP_IPC_LOCK, which counts only in the first user namespace.
func aboveLockLimit() bool {
	var held [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &held[0]) != nil || held[0].Effective>>unix.CAP_IPC_LOCK&1 == 0 {
		return false
	}
	users, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || slices.Equal(strings.Fields(string(users)), []string{"0", "0", "4294967295"})
}

func raiseLockLimit(limit uint64) string {
	return fmt.Sprintf("ulimit -l allows only %d KiB of locked memory: make it unlimited, as with docker run --ulimit memlock=-1", limit>>10)
}
