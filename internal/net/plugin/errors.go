package plugin

import (
	"fmt"
	"time"

	"github.com/shoal/shoal/internal/net/adapter"
)

const (
	adviceStart = "check that this host has the adapters and drivers that the plugin is for, and that a container is given " +
		"them; NCCL_DEBUG=INFO shows the plugin's log"
	adviceHostMemory   = "the limit on locked memory is probably too low: raise it with ulimit -l unlimited, or --ulimit memlock=-1 for a container"
	adviceDeviceMemory = "the adapter probably cannot reach the GPU's memory: load the peer-memory module, or set NCCL_NET_GDR_LEVEL=LOC"
	adviceListen       = "the adapter's port is probably down, or ulimit -l or ulimit -n leaves no room for another connection"
	adviceFabric       = "the peer has probably ended, or a port or cable between the hosts is down"
	adviceDriver       = "the plugin probably does not match the GPU's driver: install the release that is made for it"
	adviceOtherNetwork = "the plugin is probably at fault: try another release, or set NCCL_NET_PLUGIN=none"

	// A plugin's own threads may meet a fault, and warn of it, a little before a call reports it.
	warningLife = time.Second
)

// callError adds the warning that came with a result, which is all that a plugin says of the cause.
func callError(function string, r result, since time.Time) error {
	if warning := pluginLog.WarningSince(since); warning != "" {
		return fmt.Errorf("%s returned %v, after the warning %q", function, r, warning)
	}
	return fmt.Errorf("%s returned %v", function, r)
}

func recentError(function string, r result) error {
	return callError(function, r, time.Now().Add(-warningLife))
}

// failure is nil for success.
func (o *object) failure(function string, r result) error {
	advice := adviceOtherNetwork
	switch r {
	case success:
		return nil
	case systemError, remoteError, timeout:
		advice = adviceFabric
	case driverError:
		advice = adviceDriver
	}
	return o.blame(recentError(function, r), advice)
}

func (o *object) blame(cause error, advice string) error {
	return &adapter.Error{
		Adapter: o.network.adapters[o.adapter], Cause: fmt.Errorf("net plugin %s: %w", o.network.Name(), cause), Advice: advice,
	}
}
