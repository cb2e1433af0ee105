package show

import (
	"encoding/xml"
	"fmt"
	"slices"
	"strings"
)

// The drawing has the PCIe tree on the left, whose leaves are the rows of the matrix on the right. In pixels:
const (
	margin      = 20
	top         = 92
	rowHeight   = 28
	lineHeight  = 19
	cpuWidth    = 76
	levelWidth  = 26
	leafWidth   = 270
	columnWidth = 54
	letterWidth = 7
)

var fills = map[string]string{
	"XGMI": "#7fc8a9", "NV": "#7fc8a9", "PIX": "#9ecae1", "PXB": "#d0e3f2", "PHB": "#fdebc3", "SYS": "#f6c6ad", "-": "#f1f1f1",
}

type drawing struct {
	*Report
	body       strings.Builder
	rows       int
	leafX      int
	cellsShown map[string]bool
}

// SVG draws the PCIe tree, and beside it the way from each GPU and NIC to each GPU.
func (r *Report) SVG() []byte {
	d := &drawing{Report: r, cellsShown: map[string]bool{}}
	depth := 0
	for _, device := range r.machine.Devices {
		depth = max(depth, len(r.machine.Route(device.BusID, "").Up))
	}
	d.leafX = margin + cpuWidth + max(1, depth)*levelWidth
	d.text(margin, 32, `font-size="16" font-weight="bold"`, r.headline())
	d.text(margin, 52, `fill="#666"`, r.Source)
	for number := range r.packages {
		d.text(d.columnX(number)+columnWidth/2, top-8, `text-anchor="middle" font-weight="bold"`, r.packageLabel(number))
	}
	for _, cpu := range r.machine.CPUs {
		y := d.branch(margin+cpuWidth, d.children("", cpu.NUMA, margin+cpuWidth+levelWidth))
		d.box(margin, y, cpuWidth, "#e4e4ec")
		d.text(margin+cpuWidth/2, y+4, `text-anchor="middle"`, "NUMA "+Place{NUMA: cpu.NUMA}.node())
	}
	width, height := d.footer()
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" `+
		`font-family="sans-serif" font-size="12">`+"\n"+`<rect width="%[1]d" height="%[2]d" fill="white"/>`+"\n%s</svg>\n",
		width, height, &d.body)
}

func (d *drawing) columnX(number int) int { return d.leafX + leafWidth + 10 + number*columnWidth }

// A tip is the point at which a child is joined to its parent.
type tip struct{ x, y int }

// children draws what is below a device, or with no bus id below the CPU. Switches go at x.
func (d *drawing) children(busID string, numa, x int) (tips []tip) {
	m := d.machine
	if gpu := m.GPUAt(busID); gpu >= 0 && d.packages[m.GPUs[gpu].Package][0] == gpu {
		tips = append(tips, d.packageRow(m.GPUs[gpu].Package))
	}
	for _, nic := range d.NICs {
		if nic.Place == (Place{busID, numa}) {
			label := fmt.Sprintf("%s  %s  %.3g GB/s", nic.label(), nic.BusID, nic.GBps)
			tips = append(tips, d.row(label, "#fff8e1", func(to int) string { return d.distance(to, nic.Index) }))
		}
	}
	if slices.Contains(d.Unknown, Place{busID, numa}) {
		tips = append(tips, d.row("unknown  "+busID, "white", nil))
	}
	for _, device := range m.Devices {
		if device.Parent != busID || device.NUMA != numa {
			continue
		}
		below := d.children(device.BusID, numa, x+levelWidth)
		if !slices.Contains(d.Switches, Place{device.BusID, numa}) {
			tips = append(tips, below...)
			continue
		}
		y := d.branch(x, below)
		d.drawSwitch(x, y, fmt.Sprintf("%s, %.3g GB/s", device.BusID, device.GBps()))
		tips = append(tips, tip{x - 5, y})
	}
	return tips
}

func (d *drawing) drawSwitch(x, y int, title string) {
	fmt.Fprintf(&d.body, `<rect x="%d" y="%d" width="10" height="10" fill="#667"><title>%s</title></rect>`+"\n", x-5, y-5, title)
}

// branch joins children to a parent at x, and returns its height. Without any it takes a row.
func (d *drawing) branch(x int, tips []tip) (y int) {
	if tips == nil {
		return d.nextRow()
	}
	y = (tips[0].y + tips[len(tips)-1].y) / 2
	for _, t := range tips {
		fmt.Fprintf(&d.body, `<path d="M%d %d H%d V%d H%d" fill="none" stroke="#667"/>`+"\n", x, y, x+levelWidth/2, t.y, t.x)
	}
	return y
}

func (d *drawing) nextRow() (y int) {
	d.rows++
	return top + d.rows*rowHeight - rowHeight/2
}

func (d *drawing) packageRow(number int) tip {
	gpus := d.packages[number]
	first := d.GPUs[gpus[0]]
	label := d.packageLabel(number) + "  " + first.BusID
	if len(gpus) == 1 {
		label += "  " + first.Arch
	}
	at := d.row(label, "#e8f5ee", func(to int) string { return d.cell(number, to) })
	for _, gpu := range gpus[:min(len(gpus), 8)] {
		if g := d.machine.GPUs[gpu]; len(gpus) > 1 { // the partitions of a die stand together
			fmt.Fprintf(&d.body, `<rect x="%d" y="%d" width="9" height="12" fill="#3f9070"><title>GPU%d</title></rect>`+"\n",
				at.x+leafWidth-106+10*g.Partition+6*g.Die(), at.y-6, gpu)
		}
	}
	return at
}

func (d *drawing) row(label, fill string, cell func(to int) string) tip {
	y := d.nextRow()
	d.box(d.leafX, y, leafWidth, fill)
	d.text(d.leafX+8, y+4, `xml:space="preserve"`, label)
	for to := 0; cell != nil && to < len(d.packages); to++ {
		kind := strings.TrimRight(cell(to), "0123456789")
		d.cellsShown[kind] = true
		d.swatch(d.columnX(to), y, rowHeight, kind, cell(to))
	}
	return tip{d.leafX, y}
}

func (d *drawing) swatch(x, y, height int, kind, label string) {
	fmt.Fprintf(&d.body, `<rect x="%d" y="%d" width="%d" height="%d" fill="%s"/>`+"\n", x+1, y-height/2+1, columnWidth-2, height-2, fills[kind])
	d.text(x+columnWidth/2, y+4, `text-anchor="middle" font-size="11"`, label)
}

func (d *drawing) footer() (width, height int) {
	y, width := top+d.rows*rowHeight+lineHeight, d.columnX(len(d.packages))
	line := func(x int, text string) {
		d.text(x, y+4, `fill="#444"`, text)
		y, width = y+lineHeight, max(width, x+len(text)*letterWidth)
	}
	for _, entry := range legend {
		if d.cellsShown[entry.prefix] {
			d.swatch(margin, y, lineHeight, entry.prefix, entry.prefix)
			line(margin+columnWidth+8, entry.meaning)
		}
	}
	if len(d.Switches) > 0 {
		d.drawSwitch(margin+columnWidth/2, y, "PCIe switch")
		line(margin+columnWidth+8, "a PCIe switch")
	}
	for _, note := range d.Notes {
		line(margin, note)
	}
	return margin + max(width, len(d.headline())*(letterWidth+3), len(d.Source)*letterWidth), y + margin/2
}

func (d *drawing) box(x, y, width int, fill string) {
	fmt.Fprintf(&d.body, `<rect x="%d" y="%d" width="%d" height="%d" rx="4" fill="%s" stroke="#889"/>`+"\n",
		x, y-rowHeight/2+2, width, rowHeight-4, fill)
}

func (d *drawing) text(x, y int, attributes, text string) {
	fmt.Fprintf(&d.body, `<text x="%d" y="%d" %s>`, x, y, attributes)
	_ = xml.EscapeText(&d.body, []byte(text)) // a builder takes all
	d.body.WriteString("</text>\n")
}
