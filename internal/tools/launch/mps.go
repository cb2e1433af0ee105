package launch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	mpsControl = "nvidia-cuda-mps-control"
	mpsTimeout = 15 * time.Second
	// keeperScript stops the daemon if its input ends without a line, as it does when the launcher is killed.
	keeperScript = `read -r _ || { echo "quit -t 1" | "$0"; rm -rf "$CUDA_MPS_PIPE_DIRECTORY"; }`
)

// MPS is a private daemon of NVIDIA's Multi-Process Service, under which the kernels of several processes
// run side by side on one GPU.
type MPS struct {
	Env []string // what its clients need

	control, dir string
	keeper       *exec.Cmd
	lifeline     io.WriteCloser
}

// StartMPS starts a daemon that ends at Stop, or with this process.
func StartMPS(ctx context.Context) (*MPS, error) {
	control, err := exec.LookPath(mpsControl)
	if err != nil {
		return nil, fmt.Errorf("cannot start MPS: put %s, which comes with NVIDIA's driver, on PATH", mpsControl)
	}
	m := &MPS{control: control}
	if m.dir, err = os.MkdirTemp("", "shoal-mps"); err != nil {
		return nil, fmt.Errorf("cannot start MPS: %w; set TMPDIR", err)
	}
	m.Env = []string{"CUDA_MPS_PIPE_DIRECTORY=" + m.dir, "CUDA_MPS_LOG_DIRECTORY=" + m.dir}
	if err := m.startKeeper(); err != nil {
		return nil, errors.Join(fmt.Errorf("cannot start MPS: %w", err), os.RemoveAll(m.dir))
	}
	if err := m.tell(ctx, "", "-d"); err != nil {
		_ = m.lifeline.Close() // the keeper ends whatever did start
		_ = m.keeper.Wait()
		return nil, fmt.Errorf("cannot start MPS: %s -d: %w; see that nvidia-smi finds a GPU", mpsControl, err)
	}
	if renumbered, needed := renumber(os.Getenv("CUDA_VISIBLE_DEVICES")); needed {
		m.Env = append(m.Env, "CUDA_VISIBLE_DEVICES="+renumbered)
	}
	return m, nil
}

// renumber rewrites a list of ordinals for the clients, which count among the GPUs that the daemon sees.
func renumber(visible string) (_ string, needed bool) {
	entries := strings.Split(visible, ",")
	for i, entry := range entries {
		if _, err := strconv.ParseUint(strings.TrimSpace(entry), 10, 16); err != nil {
			return "", false
		}
		entries[i] = strconv.Itoa(i)
	}
	return strings.Join(entries, ","), true
}

func (m *MPS) startKeeper() (err error) {
	m.keeper = exec.Command("/bin/sh", "-c", keeperScript, m.control)
	m.keeper.Env = append(os.Environ(), m.Env...)
	m.keeper.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if m.lifeline, err = m.keeper.StdinPipe(); err != nil {
		return err
	}
	return m.keeper.Start()
}

// Stop ends the daemon and removes its folder.
func (m *MPS) Stop() error {
	// The plain form waits for clients, which may never leave after a failure.
	err := m.tell(context.Background(), "quit\n")
	if err != nil {
		err = m.tell(context.Background(), "quit -t 1\n")
	}
	_, _ = io.WriteString(m.lifeline, "\n") // fails only if the keeper is gone already
	_ = m.keeper.Wait()
	if err != nil {
		return fmt.Errorf("cannot stop MPS: %w; try: echo quit | %s %s", err, m.Env[0], mpsControl)
	}
	_ = os.RemoveAll(m.dir) // the daemon may still be writing its log
	return nil
}

func (m *MPS) tell(ctx context.Context, input string, flags ...string) error {
	ctx, cancel := context.WithTimeout(ctx, mpsTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, m.control, flags...)
	cmd.Env = append(os.Environ(), m.Env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // out of the reach of Ctrl-C
	if input != "" {
		cmd.Stdin = strings.NewReader(input)
	}
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr
	return cmd.Run()
}
