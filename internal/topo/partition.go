package topo

import (
	"errors"
	"fmt"
	"slices"
)

// mostDies is the number of compute dies in all but MI300A and MI308X.
const mostDies = 8

// AsCPX returns the machine as it would be in CPX mode, with a GPU for each compute die.
func (m *Machine) AsCPX() (*Machine, error) {
	if m.ComputeMode() != "SPX" {
		return nil, errors.New("only MI300 and MI350 GPUs in SPX mode can be divided: give the topology of such a machine")
	}
	dies := mostDies
	if units := m.GPUs[0].Units; units > 0 && units%mostUnitsPerDie == 0 {
		dies = min(units/mostUnitsPerDie, mostDies)
	}
	partitionOf := func(busID string, number int) string {
		slot, _ := splitFunction(busID)
		return fmt.Sprintf("%s.%d", slot, number)
	}
	split := &Machine{Version: m.Version, CPUs: slices.Clone(m.CPUs), Devices: slices.Clone(m.Devices), NICs: slices.Clone(m.NICs)}
	for _, whole := range m.GPUs {
		device, _ := m.Device(whole.BusID)
		for number := range dies {
			device.BusID = partitionOf(whole.BusID, number)
			split.adopt(device)
			split.GPUs = append(split.GPUs, GPU{BusID: device.BusID, Name: whole.Name, Arch: whole.Arch, Units: whole.Units / dies, ComputeMode: CPX})
		}
	}
	for _, link := range m.Links {
		for pair := range dies * dies {
			split.Links = append(split.Links, Link{
				Kind: link.Kind, From: partitionOf(link.From, pair/dies), To: partitionOf(link.To, pair%dies), Count: link.Count,
			})
		}
	}
	return split.tidy(), nil
}
