package launch

import (
	"os"
	"os/signal"
	"syscall"
)

// CatchSignals diverts the signals that are meant for a whole job to a channel for Job.Signals.
func CatchSignals() (signals <-chan os.Signal, stop func()) {
	caught := make(chan os.Signal, 8)
	for _, sig := range []os.Signal{
		syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT,
		syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGTSTP, syscall.SIGCONT,
	} {
		if !signal.Ignored(sig) { // as under nohup
			signal.Notify(caught, sig)
		}
	}
	return caught, func() { signal.Stop(caught) }
}

func forward(ranks []*process, sig syscall.Signal) {
	if sig != syscall.SIGTSTP {
		signalAll(ranks, sig)
		return
	}
	// The shell waits for the launcher itself to stop.
	signalAll(ranks, syscall.SIGSTOP)
	_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
}

func signalAll(ranks []*process, sig syscall.Signal) {
	for _, p := range ranks {
		p.signal(sig)
	}
}
