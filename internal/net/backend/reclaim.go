package backend

import "context"

// A rank can take back the slots of outboxes and inboxes that are empty, in one of two ways. Their counts go on.

// Movable is an outbox or an inbox that touches its slots only while it has a message.
type Movable interface {
	// Move gives it other slots, before its next message.
	Move(slots Slots)
}

// Reclaimer is a backend whose inboxes wait for messages in their slots, so that only disconnecting frees those.
type Reclaimer interface {
	// Halt ends the outboxes and inboxes of so many channels, from the first.
	Halt(channels int)
	// Disconnect follows every rank's Halt, and returns when the slots are free. Outbox and Inbox may then be called again.
	Disconnect(ctx context.Context) error
}
