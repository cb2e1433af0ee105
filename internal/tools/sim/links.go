package sim

// traffic is the messages that have queued for a cluster's links. Its times are in nanoseconds.
type traffic struct {
	cluster *Cluster
	queues  []linkQueue // by host, then link
}

type linkQueue struct{ perByte, freeAt, occupied float64 }

func newTraffic(c *Cluster) traffic {
	t := traffic{cluster: c}
	for range c.Hosts {
		for _, l := range c.links {
			t.queues = append(t.queues, linkQueue{perByte: 1 / l.gbps})
		}
	}
	return t
}

// send returns when the last byte of a message has passed the links between two ranks.
func (t *traffic) send(from, to int, bytes, sent float64) float64 {
	c := t.cluster
	host, gpu, peerHost, peer := from/c.PerHost, from%c.PerHost, to/c.PerHost, to%c.PerHost
	if host == peerHost {
		return t.carry(host, c.inside[gpu][peer], bytes, sent)
	}
	return max(t.carry(host, c.leaving[gpu], bytes, sent), t.carry(peerHost, c.arrival[peer], bytes, sent))
}

// carry queues a message on each link of a route. It streams through them, so the slowest decides.
func (t *traffic) carry(host int, links route, bytes, sent float64) (arrival float64) {
	queues := t.queues[host*len(t.cluster.links):]
	for _, link := range links {
		q := &queues[link]
		q.freeAt, q.occupied = max(q.freeAt, sent)+bytes*q.perByte, q.occupied+bytes*q.perByte
		arrival = max(arrival, q.freeAt)
	}
	return arrival
}

// busiest returns the link of each tier that was occupied longest.
func (t *traffic) busiest() (busiest [tiers]occupation) {
	for i, queue := range t.queues {
		if l := t.cluster.links[i%len(t.cluster.links)]; queue.occupied > busiest[l.tier].time {
			busiest[l.tier] = occupation{l.name, queue.occupied}
		}
	}
	return busiest
}
