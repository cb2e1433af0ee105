package test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shoal/shoal"
)

const poison = 0xa5

// fill returns a new buffer of int32 whose every byte has the value.
func (a *actor) fill(count int, value byte) shoal.Buffer {
	return a.place(shoal.Int32, bytes.Repeat([]byte{value}, 4*count))
}

// holdsOnly reports whether all the bytes of a buffer are among the values.
func (a *actor) holdsOnly(b shoal.Buffer, values ...byte) bool {
	return !slices.ContainsFunc(a.read(b), func(got byte) bool { return !slices.Contains(values, got) })
}

// orLaterError waits for the error of a call that may return before the fault is known.
func (a *actor) orLaterError(err error) error {
	for start := time.Now(); err == nil && time.Since(start) < processPatience/2; err = a.Err() {
		time.Sleep(time.Millisecond)
	}
	return err
}

// wantSticky returns the error if the next call and the error query repeat it.
func (a *actor) wantSticky(err error) error {
	if err == nil {
		return nil
	}
	for _, again := range []error{a.Err(), a.Barrier(background)} {
		if again == nil || again.Error() != err.Error() {
			return fmt.Errorf("%q did not stick: then came %q", err.Error(), fmt.Sprint(again))
		}
	}
	return err
}

// sumOnes makes one all-reduce, and checks its result or, if it fails, its source.
func (a *actor) sumOnes(count int, options ...shoal.Option) error {
	a.used = 0
	dst, src := a.fill(count, poison), a.fill(count, 1)
	err := a.AllReduce(a.ctx, dst, src, shoal.Sum, options...)
	switch {
	case !a.holdsOnly(src, 1):
		return errors.New("the source has changed")
	case err == nil && !a.holdsOnly(dst, byte(a.Size())):
		return errors.New("the sum is wrong")
	}
	return err
}

var (
	// sumOnce runs on a ring, where most ranks wait for a neighbour that is not at fault.
	sumOnce = defineAct("sum", func(a *actor, c cue) error {
		time.Sleep(c.Delay)
		return a.wantSticky(a.sumOnes(c.Count, shoal.WithAlgorithm(shoal.Ring)))
	})

	sumForever = defineAct("sum forever", func(a *actor, c cue) (err error) {
		for err == nil {
			err = a.sumOnes(c.Count)
		}
		return a.wantSticky(err)
	})

	awaitError = defineAct("await error", func(a *actor, _ cue) error { return a.orLaterError(nil) })

	receive = defineAct("receive", func(a *actor, c cue) error { return a.Recv(a.ctx, a.fill(1, 0), c.Rank) })

	abort = defineAct("abort", func(a *actor, c cue) error {
		time.AfterFunc(c.Delay, a.Abort)
		return nil
	})

	closeComm = defineAct("close", func(a *actor, _ cue) error { return a.Close() })

	// shrink goes on without the culprits, as a program would.
	shrink = defineAct("shrink", func(a *actor, _ cue) error {
		fault, ok := errors.AsType[*shoal.Error](a.Err())
		if !ok {
			return errors.New("nothing has failed")
		}
		var excluded []int
		for _, culprit := range fault.Culprits {
			excluded = append(excluded, culprit.Rank)
		}
		smaller, err := a.Shrink(a.ctx, excluded)
		if err != nil {
			return err
		}
		failed := a.Comm
		a.Comm, a.figure = smaller, float64(smaller.Size())
		a.unshare()
		return failed.Close()
	})

	// share moves to memory that the other ranks reach directly.
	share = defineAct("share", func(a *actor, _ cue) (err error) {
		a.unshared = a.memory
		a.memory, err = a.Alloc(a.ctx, shoal.Uint8, a.memory.Len())
		return err
	})

	// rehearse works out the data of the trials beforehand.
	rehearse = defineAct("rehearse", func(a *actor, c cue) error {
		a.scripts = nil
		for _, tr := range c.Trials {
			a.scripts = append(a.scripts, tr.write(a.Size()))
		}
		return nil
	})

	// runScripts makes Count calls, or goes on until one fails if that is negative. Delay limits each.
	runScripts = defineAct("run scripts", func(a *actor, c cue) error {
		for i := 0; i != c.Count; i++ {
			if err := a.runScript(a.scripts[i%len(a.scripts)], c.Delay); err != nil {
				return err
			}
		}
		return nil
	})
)

func (a *actor) unshare() {
	if a.unshared.Len() > 0 {
		a.memory = a.unshared
	}
}

// runScript checks the result of a call that succeeds. One that fails may have changed only its destination.
func (a *actor) runScript(s *script, limit time.Duration) error {
	a.used = 0
	st := s.stage(a.member)
	call := s.prepare(a.member, st)
	var err error
	if limit > 0 { // a script's calls have no context of their own
		ctx, cancel := context.WithTimeout(a.ctx, limit)
		defer cancel()
		var group shoal.Group
		_ = call(shoal.InGroup(&group)) // Run returns its error again
		err = group.Run(ctx)
	} else {
		err = call()
	}
	got := a.read(st.area)
	if err != nil { // the buffers are the program's again, and no rank may make a result of this
		a.write(st.area, make([]byte, len(got)))
	}
	if err != nil && st.dst.Len() > 0 {
		at := int(st.dst.Pointer() - st.area.Pointer())
		copy(got[at:][:st.dst.Len()*s.Type.Size()], st.want[at:])
	}
	if wrong := sameBytes(got, st.want); wrong != nil {
		a.Abort() // the others would wait for this rank
		return fmt.Errorf("%+v returned %q: %w", s.trial, fmt.Sprint(err), wrong)
	}
	return err
}
