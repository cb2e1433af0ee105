package chart

import (
	"bytes"
	"fmt"
	"math"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// A Lead is how many times faster one library is than another, at each size.
type Lead struct {
	Name   string
	Sizes  []int
	Ratios []float64
	// Leads of one Colour belong together, and the Dashed one is the variant.
	Colour int
	Dashed bool
}

// DrawLeads returns an SVG picture.
func DrawLeads(title string, leads []Lead) ([]byte, error) {
	p := newPanel(title, "times faster")
	p.Legend.Top, p.Legend.ThumbnailWidth, p.Legend.TextStyle.Font.Variant, p.Legend.TextStyle.Font.Size = true, 28, "Sans", 10
	p.Legend.Padding, p.Legend.Left, p.Legend.XOffs = 2, true, 440
	level := plotter.NewFunction(func(float64) float64 { return 1 })
	p.Add(level)
	for _, lead := range leads {
		var points plotter.XYs
		for i, size := range lead.Sizes {
			points = append(points, plotter.XY{X: math.Log2(float64(size)), Y: lead.Ratios[i]})
		}
		line, dots, err := plotter.NewLinePoints(points)
		if err != nil {
			return nil, err
		}
		line.Color, line.Width = colours[1+lead.Colour%(len(colours)-1)], 1.5
		if lead.Dashed {
			line.Dashes = []vg.Length{5, 3}
		}
		dots.GlyphStyle = draw.GlyphStyle{Color: line.Color, Radius: 2, Shape: draw.CircleGlyph{}}
		p.Add(line, dots)
		p.Legend.Add(lead.Name, line)
	}
	p.Y.Min, p.Y.Max = 0, math.Ceil(p.Y.Max)
	var ticks plot.ConstantTicks
	for lead := 0.0; lead <= p.Y.Max; lead++ {
		ticks = append(ticks, plot.Tick{Value: lead, Label: fmt.Sprint(lead, "x")})
	}
	p.Y.Tick.Marker = ticks
	canvas, err := p.WriterTo(640, 300, "svg")
	if err != nil {
		return nil, err
	}
	var picture bytes.Buffer
	_, err = canvas.WriteTo(&picture)
	return picture.Bytes(), err
}
