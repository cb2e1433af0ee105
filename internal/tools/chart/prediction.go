package chart

import (
	"math"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// A Series is the times of one plan, or of one log, in ascending order of size.
type Series struct {
	Name         string
	Sizes        []int
	Microseconds []float64
	// BusFactor turns bytes a second into bus bandwidth.
	BusFactor float64
	// A Measured series is drawn as rings, and a predicted one as a line.
	Measured bool
}

// DrawPrediction returns a picture with the times on the left and the bus bandwidths on the right.
func DrawPrediction(title string, all []Series, format string) ([]byte, error) {
	times, rates, legend := newPanel(title, "µs per call"), newPanel("Bus bandwidth", "GB/s"), newLegend()
	for i, s := range all {
		var slowness, speed plotter.XYs
		for at, size := range s.Sizes {
			x, time := math.Log2(float64(size)), s.Microseconds[at]
			slowness, speed = append(slowness, plotter.XY{X: x, Y: time}), append(speed, plotter.XY{X: x, Y: float64(size) * s.BusFactor / time / 1e3})
		}
		for panel, points := range map[*plot.Plot]plotter.XYs{times: slowness, rates: speed} {
			line, dots, err := plotter.NewLinePoints(points)
			if err != nil {
				return nil, err
			}
			line.Color, line.Width = colours[(i+1)%len(colours)], 1.5
			dots.GlyphStyle = draw.GlyphStyle{Color: line.Color, Radius: 1.4, Shape: draw.CircleGlyph{}}
			if s.Measured {
				line.Width, dots.Radius, dots.Shape = 0, 2.5, draw.RingGlyph{}
			}
			if panel.Add(line, dots); panel == times {
				legend.Add(s.Name, line, dots)
			}
		}
	}
	rates.Y.Min = 0
	return drawStrips(1, format, func(_ int, strip draw.Canvas) error {
		drawPanels(strip, times, rates, legend, vg.Length(1.5*legendWidth))
		return nil
	})
}
