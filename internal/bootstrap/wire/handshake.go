// Package wire is what ranks say to each other on a control connection: a handshake, then frames.
package wire

import (
	"bytes"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/shoal/shoal/internal/version"
)

// Version numbers everything that ranks exchange. Raise it with any change that an older rank would misread.
const Version = 3

var (
	// ErrStranger means that the other end is not Shoal, or belongs to another job.
	ErrStranger = errors.New("another program or job answers there")
	// ErrSecret means that the two ends have different secrets.
	ErrSecret = errors.New("the job's secret differs between ranks: give every rank the same SHOAL_SECRET, or the same ID")
)

// VersionError means that the other end speaks another version of the wire format.
type VersionError struct{ Theirs uint16 }

func (e *VersionError) Error() string {
	return fmt.Sprintf("this process, of Shoal %s, speaks wire version %d and its peer version %d: run the same release on every rank",
		version.Number, Version, e.Theirs)
}

// Digest is a short name for a list of strings.
type Digest [16]byte

// DigestOf hashes the parts, keeping their boundaries.
func DigestOf(parts ...string) Digest {
	var e Encoder
	for _, part := range parts {
		e.Text(part)
	}
	sum := sha256.Sum256(e)
	return Digest(sum[:len(Digest{})])
}

// Key says which listener a connection is meant for, in public, and holds the secret that both ends must prove.
type Key struct {
	name   Digest
	secret string
	check  Check
}

// Check is a further step of the handshake, for ends that have proved the key.
type Check interface {
	Introduce(conn io.ReadWriter) error
	Admit(conn io.ReadWriter) error
}

// NewKey returns the key of a name and a secret, which may be empty.
func NewKey(name, secret string) Key { return Key{name: DigestOf(name), secret: secret} }

// With returns a key that also demands the check. Keys that are derived from it do not.
func (k Key) With(check Check) Key {
	k.check = check
	return k
}

// Derive returns a key for a part of what k stands for.
func (k Key) Derive(label string) Key {
	return Key{name: DigestOf(string(k.name[:]), label), secret: string(k.sign([]byte("derive"), []byte(label)))}
}

// Named returns the key under another public name.
func (k Key) Named(name Digest) Key {
	k.name = name
	return k
}

func (k Key) sign(parts ...[]byte) []byte {
	mac := hmac.New(sha256.New, []byte(k.secret))
	for _, part := range parts {
		mac.Write(part)
	}
	return mac.Sum(nil)
}

// A greeting is the magic, the version, the key's name and a nonce. Its layout is the same in every version,
// so that any two releases can tell each other that they differ.
const (
	magic        = "SHOAL\x00"
	nameAt       = len(magic) + 2
	nonceAt      = nameAt + len(Digest{})
	greetingSize = nonceAt + 16
)

func newGreeting(name Digest) []byte {
	greeting := make([]byte, greetingSize)
	copy(greeting, magic)
	binary.BigEndian.PutUint16(greeting[len(magic):], Version)
	copy(greeting[nameAt:], name[:])
	rand.Read(greeting[nonceAt:])
	return greeting
}

func (k Key) checkGreeting(greeting []byte) error {
	if !bytes.HasPrefix(greeting, []byte(magic)) || Digest(greeting[nameAt:nonceAt]) != k.name {
		return ErrStranger
	}
	if theirs := binary.BigEndian.Uint16(greeting[len(magic):]); theirs != Version {
		return &VersionError{theirs}
	}
	return nil
}

// Introduce runs the dialling side of the handshake. It reads nothing beyond it.
func Introduce(conn io.ReadWriter, key Key) error {
	ours := newGreeting(key.name)
	theirs, err := trade(conn, ours, greetingSize)
	if err != nil {
		return err
	}
	if err := key.checkGreeting(theirs); err != nil {
		return err
	}
	proof, err := trade(conn, key.sign([]byte("dialer"), ours, theirs), sha256.Size)
	if err != nil {
		return err
	}
	if !hmac.Equal(proof, key.sign([]byte("listen"), ours, theirs)) {
		return ErrSecret
	}
	if key.check != nil {
		return key.check.Introduce(conn)
	}
	return nil
}

// Admit runs the listening side of the handshake. It reads nothing beyond it. The dialler proves itself first,
// so connecting yields neither the key's name nor anything to test guesses of the secret against.
func Admit(conn io.ReadWriter, key Key) error {
	return AdmitAny(conn, func(Digest) (Key, bool) { return key, true })
}

// AdmitAny is Admit for a listener with several keys, of which find returns the one with a name.
func AdmitAny(conn io.ReadWriter, find func(name Digest) (Key, bool)) error {
	theirs := make([]byte, greetingSize)
	if _, err := io.ReadFull(conn, theirs); err != nil {
		return err
	}
	key, found := find(Digest(theirs[nameAt:nonceAt]))
	ours := newGreeting(key.name)
	if err := key.checkGreeting(theirs); !found || errors.Is(err, ErrStranger) {
		return turnAway(conn, newGreeting(Digest{}), ErrStranger)
	} else if err != nil {
		return turnAway(conn, ours, err)
	}
	proof, err := trade(conn, ours, sha256.Size)
	if err != nil {
		return err
	}
	if !hmac.Equal(proof, key.sign([]byte("dialer"), theirs, ours)) {
		return turnAway(conn, make([]byte, sha256.Size), ErrSecret)
	}
	_, err = conn.Write(key.sign([]byte("listen"), theirs, ours))
	if err == nil && key.check != nil {
		return key.check.Admit(conn)
	}
	return err
}

// turnAway sends an answer from which the dialler can work out the reason.
func turnAway(conn io.Writer, answer []byte, reason error) error {
	_, _ = conn.Write(answer)
	return reason
}

func trade(conn io.ReadWriter, message []byte, answerSize int) ([]byte, error) {
	if _, err := conn.Write(message); err != nil {
		return nil, err
	}
	answer := make([]byte, answerSize)
	_, err := io.ReadFull(conn, answer)
	return answer, err
}
