// Package chart draws the times of candidates, and what was picked among them.
package chart

import (
	"bytes"
	"fmt"
	"image/color"
	"math"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/curves"
	"github.com/shoal/shoal/internal/tune/rules"
)

const (
	width, rowHeight = 860, 330
	legendWidth      = 120
	margin           = 12
	// The right panel ends here: slower candidates are out of the running.
	mostLoss = 100
)

// An algorithm has a colour, from Okabe and Ito's set for colour-blind readers, and a protocol has a dash.
var (
	colours = []color.Color{
		color.Black, rgb(0x0072b2), rgb(0x009e73), rgb(0xd55e00), rgb(0xcc79a7), rgb(0x56b4e9), rgb(0xe69f00), rgb(0x777777),
	}
	dashes    = [plan.NumProtocols][]vg.Length{plan.LL: {1.5, 2}, plan.LL128: {6, 3}}
	highlight = color.NRGBA{R: 0xf0, G: 0xd0, B: 0x20, A: 0x90}
)

func rgb(hex uint32) color.Color {
	return color.RGBA{R: uint8(hex >> 16), G: uint8(hex >> 8), B: uint8(hex), A: 0xff}
}

// A Row of the chart shows a set, and highlights a candidate at each of its sizes.
type Row struct {
	curves.Set
	Picks []rules.Choice
}

// Draw returns a picture in a format such as "svg", "png" or "pdf". Each row has the times on the left,
// and on the right the loss to the best, in which differences of a few percent show.
func Draw(rows []Row, format string) ([]byte, error) {
	return drawStrips(len(rows), format, func(i int, strip draw.Canvas) error { return rows[i].draw(strip) })
}

func drawStrips(count int, format string, drawStrip func(int, draw.Canvas) error) ([]byte, error) {
	canvas, err := draw.NewFormattedCanvas(width, vg.Length(rowHeight*count), format)
	if err != nil {
		return nil, err
	}
	page := draw.New(canvas)
	page.SetColor(color.White)
	page.Fill(page.Path())
	for i := range count {
		strip := draw.Tiles{Rows: count, Cols: 1}.At(page, 0, i)
		if err := drawStrip(i, draw.Crop(strip, margin, -margin, margin, -margin)); err != nil {
			return nil, err
		}
	}
	var picture bytes.Buffer
	_, err = canvas.WriteTo(&picture)
	return picture.Bytes(), err
}

func (r Row) draw(strip draw.Canvas) error {
	times, losses, legend := newPanel(r.Title(), "µs per call"), newPanel("Loss to the best", "% slower"), newLegend()
	addSeries := func(name string, style draw.LineStyle, timeAt func(at int) float64) error {
		var absolute, relative plotter.XYs
		for at, size := range r.Sizes {
			if _, best := r.Best(at); timeAt(at) > 0 {
				x := math.Log2(float64(size))
				absolute = append(absolute, plotter.XY{X: x, Y: timeAt(at)})
				relative = append(relative, plotter.XY{X: x, Y: 100 * (timeAt(at)/best - 1)})
			}
		}
		for panel, points := range map[*plot.Plot]plotter.XYs{times: absolute, losses: relative} {
			line, dots, err := plotter.NewLinePoints(points)
			if err != nil {
				return err
			}
			line.LineStyle, dots.GlyphStyle = style, draw.GlyphStyle{Color: style.Color, Radius: 1.4, Shape: draw.CircleGlyph{}}
			panel.Add(line, dots)
		}
		legend.Add(name, &plotter.Line{LineStyle: style})
		return nil
	}
	if err := addSeries("picked", draw.LineStyle{Color: highlight, Width: 7}, func(at int) float64 { return r.Time(r.Picks[at], at) }); err != nil {
		return err
	}
	for _, c := range r.Curves {
		style := draw.LineStyle{Color: colours[int(c.Choice.Algorithm)%len(colours)], Width: 1.2, Dashes: dashes[c.Choice.Protocol]}
		if err := addSeries(curves.Name(c.Choice), style, func(at int) float64 { return c.Microseconds[at] }); err != nil {
			return err
		}
	}
	losses.Y.Min, losses.Y.Max = -3, mostLoss
	drawPanels(strip, times, losses, legend, legendWidth)
	return nil
}

func newLegend() plot.Legend {
	legend := plot.NewLegend()
	legend.Top, legend.Left, legend.YOffs, legend.ThumbnailWidth, legend.Padding = true, true, -24, 28, 3
	legend.TextStyle.Font.Variant, legend.TextStyle.Font.Size = "Sans", 10
	return legend
}

func drawPanels(strip draw.Canvas, times, other *plot.Plot, legend plot.Legend, legendWidth vg.Length) {
	times.Y.Scale, times.Y.Tick.Marker = plot.LogScale{}, plot.TickerFunc(timeTicks)
	times.Y.Min, times.Y.Max = times.Y.Min/1.2, times.Y.Max*1.2
	panels, tiles := draw.Crop(strip, 0, -legendWidth, 0, 0), draw.Tiles{Rows: 1, Cols: 2, PadX: 2 * margin}
	times.Draw(tiles.At(panels, 0, 0))
	other.Draw(tiles.At(panels, 1, 0))
	legend.Draw(draw.Crop(strip, strip.Size().X-legendWidth+margin, 0, 0, 0))
}

// newPanel has the logarithm of the size along its bottom.
func newPanel(title, unit string) *plot.Plot {
	p := plot.New()
	p.Title.Text, p.Title.Padding, p.X.Label.Text, p.Y.Label.Text = title, 8, "size", unit
	for _, style := range []*draw.TextStyle{&p.Title.TextStyle, &p.X.Label.TextStyle, &p.Y.Label.TextStyle, &p.X.Tick.Label, &p.Y.Tick.Label} {
		style.Font.Variant = "Sans"
	}
	p.X.Tick.Marker = plot.TickerFunc(sizeTicks)
	grid := plotter.NewGrid()
	grid.Horizontal.Color, grid.Vertical.Color = color.Gray{Y: 0xe4}, color.Gray{Y: 0xe4}
	p.Add(grid)
	return p
}

// sizeTicks labels up to seven powers of two.
func sizeTicks(least, most float64) (ticks []plot.Tick) {
	step := 1 + int(most-least)/7
	for power := max(0, int(math.Ceil(least))); power <= min(62, int(most)); power++ {
		tick := plot.Tick{Value: float64(power)}
		if power%step == 0 {
			tick.Label = textfile.FormatSize(1 << power)
		}
		ticks = append(ticks, tick)
	}
	return ticks
}

// timeTicks labels the powers of ten, and over a short range their doubles and halves too.
func timeTicks(least, most float64) (ticks []plot.Tick) {
	for power := int(math.Floor(math.Log10(least))); math.Pow10(power) <= most; power++ {
		for digit := 1.0; digit < 10; digit++ {
			tick := plot.Tick{Value: digit * math.Pow10(power)}
			if digit == 1 || most/least < 100 && (digit == 2 || digit == 5) {
				tick.Label = fmt.Sprintf("%.*f", max(0, -power), tick.Value)
			}
			ticks = append(ticks, tick)
		}
	}
	return ticks
}
