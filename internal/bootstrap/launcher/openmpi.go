package launcher

import (
	"context"
	"net"
	"os"
	"regexp"
	"strings"
)

// mpirunAddress is set up to Open MPI 4, as in "12.0;tcp://10.0.0.1,10.1.0.1:5000;tcp6://[fd00::1]:5001".
const mpirunAddress = "OMPI_MCA_orte_hnp_uri"

// mpirunVariables name a launch. Open MPI 4's namespace alone has only 16 bits that vary.
var mpirunVariables = []string{"PMIX_NAMESPACE", mpirunAddress}

var (
	hostInNamespace = regexp.MustCompile(`^[^-]+-(.+)-\d+@\d+$`)
	hostsInAddress  = regexp.MustCompile(`;tcp6?://([^;]+):\d+`)
)

func openMPI(env *environment) *launch {
	l := env.read("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
	l.Name = env.pick(mpirunVariables...).String()
	l.unique = l.Name != ""
	// Open MPI 4 draws 128 random bits for each job, as a key for the fabric.
	l.Secret = env.get("OMPI_MCA_orte_precondition_transports")
	// No variable names rank 0's host. mpirun's normally runs the first ranks.
	hosts, here := mpirunHost(env)
	if len(hosts) == 0 {
		return l
	}
	l.findHolder = func(_ context.Context, job *Job) error {
		job.Hosts = hosts
		job.Holds = here && env.get("OMPI_COMM_WORLD_LOCAL_RANK") == "0"
		job.Hint = "if mpirun's own host runs no rank, use its option -x to " + nameTheHost
		return nil
	}
	return l
}

// mpirunHost returns the name or the addresses of mpirun's host, and whether this process runs there.
func mpirunHost(env *environment) (hosts []string, here bool) {
	if match := hostInNamespace.FindStringSubmatch(env.get("PMIX_NAMESPACE")); match != nil {
		own, _ := os.Hostname()
		return match[1:], shortName(own) == shortName(match[1])
	}
	for _, match := range hostsInAddress.FindAllStringSubmatch(env.get(mpirunAddress), -1) {
		for host := range strings.SplitSeq(match[1], ",") {
			hosts = append(hosts, strings.Trim(host, "[]"))
		}
	}
	// On its own host, mpirun is the daemon. Addresses would not tell: a container bridge's is on every host.
	mpirun, _, _ := strings.Cut(env.get(mpirunAddress), ";")
	daemon, _, _ := strings.Cut(env.get("OMPI_MCA_orte_local_daemon_uri"), ";")
	return hosts, daemon == mpirun
}

func shortName(host string) string {
	if net.ParseIP(host) != nil {
		return host
	}
	short, _, _ := strings.Cut(host, ".")
	return short
}
