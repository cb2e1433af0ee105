package ucx

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// closeTime bounds the wait for an endpoint to close, which needs no peer.
const closeTime = time.Second

// endpoint is the connection that all links to a peer share. Its methods need the transport's lock.
type endpoint struct {
	transport  *Transport
	peer       int
	id, handle uintptr
	failed     bool
}

// endpoints finds an endpoint by its id, because C may not keep a Go pointer.
var (
	endpoints sync.Map
	lastID    atomic.Uintptr
)

// endpointFailed is called by UCX, from inside a call that holds the transport's lock.
func endpointFailed(id, _, cause uintptr) uintptr {
	if e, ok := endpoints.Load(id); ok {
		e.(*endpoint).fail(status(cause).explain("keep the connection"))
	}
	return 0
}

func (t *Transport) endpoint(peer int) *endpoint {
	if e := t.endpoints[peer]; e != nil {
		return e
	}
	f, e := t.frame, &endpoint{transport: t, peer: peer, id: lastID.Add(1)}
	t.endpoints[peer] = e
	endpoints.Store(e.id, e)
	params := endpointParams{
		mask: fieldAddress | fieldErrorMode | fieldErrorHandler, address: f.Pin(t.Peers[peer].Address),
		errorMode: errorModePeer, handler: api.onError, argument: e.id,
	}
	err := t.call(api.endpointCreate, t.worker, f.Stage(bytesOf(&params)), f.Out(0)).explain("connect")
	if err == nil {
		e.handle = f.Word(0)
		err = t.checkRoutes(peer, e.routes())
	}
	if err != nil {
		e.fail(err)
	}
	return e
}

func (e *endpoint) fail(err error) {
	if !e.failed {
		if e.failed = true; e.transport.ports != nil {
			err = fmt.Errorf("on the adapters %v: %w", e.transport.ports, err)
		}
		e.transport.Broken(e.peer, err)
	}
}

// started takes the result of a non-blocking call, and returns its request if it has one.
func (e *endpoint) started(result uintptr, action string) (request uintptr) {
	if cause := failure(result); cause != 0 {
		e.fail(cause.explain(action))
		return 0
	}
	return result
}

// finished frees and clears a request if it is over.
func (e *endpoint) finished(request *uintptr, action string) bool {
	if *request == 0 {
		return true
	}
	t := e.transport
	outcome := t.call(api.requestStatus, *request)
	if outcome == inProgress {
		return false
	}
	t.frame.Call(api.free, *request)
	*request = 0
	if outcome != 0 {
		e.fail(outcome.explain(action))
	}
	return true
}

func (e *endpoint) close() {
	endpoints.Delete(e.id)
	if e.failed = true; e.handle == 0 {
		return
	}
	t, params := e.transport, requestParams{mask: fieldFlags, flags: closeByForce}
	request := e.started(t.frame.Call(api.endpointClose, e.handle, t.frame.Stage(bytesOf(&params))), "close")
	for start := time.Now(); !e.finished(&request, "close") && time.Since(start) < closeTime; {
		t.frame.Call(api.progress, t.worker)
	}
}
