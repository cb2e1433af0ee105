package tcp

import (
	"cmp"
	"net"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The sockets never block, so the calls are raw: the scheduler need not hear of them.

func send(socket int, head, tail []byte) (int, unix.Errno) {
	const flags = unix.MSG_DONTWAIT | unix.MSG_NOSIGNAL
	if len(tail) == 0 {
		return count(unix.RawSyscall6(unix.SYS_SENDTO, uintptr(socket), uintptr(unsafe.Pointer(&head[0])), uintptr(len(head)), flags, 0, 0))
	}
	parts := [...]unix.Iovec{{Base: &head[0], Len: uint64(len(head))}, {Base: &tail[0], Len: uint64(len(tail))}}
	message := unix.Msghdr{Iov: &parts[0], Iovlen: uint64(len(parts))}
	return count(unix.RawSyscall(unix.SYS_SENDMSG, uintptr(socket), uintptr(unsafe.Pointer(&message)), flags))
}

func receive(socket int, room []byte) (int, unix.Errno) {
	return count(unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(socket), uintptr(unsafe.Pointer(&room[0])), uintptr(len(room)), unix.MSG_DONTWAIT, 0, 0))
}

func count(result, _ uintptr, errno unix.Errno) (int, unix.Errno) {
	if errno != 0 {
		return 0, errno
	}
	return int(result), 0
}

// unacknowledged returns the bytes that the peer's host is not known to have.
func unacknowledged(socket int) int {
	bytes, _ := unix.IoctlGetInt(socket, unix.SIOCOUTQ) // a socket that cannot tell has nothing to wait for
	return bytes
}

func duplicate(conn net.Conn) (socket int, failure error) {
	raw, err := conn.(syscall.Conn).SyscallConn()
	if err != nil {
		return noSocket, err
	}
	err = raw.Control(func(fd uintptr) { socket, failure = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	return socket, cmp.Or(err, failure)
}
