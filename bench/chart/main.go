// Chart draws Shoal's lead over NCCL as SVG, from the output of "bench/gpu --json" on its standard input.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"strings"

	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/chart"
)

const maxInputBytes = 16 << 20

func main() {
	picture, err := draw(os.Stdin)
	if err == nil {
		_, err = os.Stdout.Write(picture)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func draw(input io.Reader) ([]byte, error) {
	data, err := textfile.ReadAll(input, maxInputBytes)
	if err != nil {
		return nil, fmt.Errorf("standard input: %w", err)
	}
	var title string
	var leads []chart.Lead
	for decoder, colour := json.NewDecoder(strings.NewReader(textfile.Decode(data))), 0; decoder.More(); colour++ {
		var run struct {
			GPU     string
			Version string `json:"nccl_version"`
			Tables  []contest.Table
		}
		if err := decoder.Decode(&run); err != nil {
			return nil, fmt.Errorf("the input is not from bench/gpu --json: %w", err)
		}
		for _, table := range run.Tables {
			work, name, _ := strings.Cut(table.Title, ", ")
			title = fmt.Sprintf("Shoal over NCCL %s: %s, ranks sharing one %s", run.Version, work, run.GPU)
			for _, lead := range table.Leads {
				if lead.Of == "shoal" && lead.Over == "nccl" {
					leads = append(leads, chart.Lead{
						Name: name, Sizes: sizesOf(table), Ratios: lead.Ratios, Colour: colour, Dashed: strings.HasSuffix(name, "graph"),
					})
				}
			}
		}
	}
	if leads == nil {
		return nil, errors.New("the input compares nothing with NCCL; run bench/gpu --json with the contenders shoal and nccl")
	}
	return chart.DrawLeads(title, leads)
}

func sizesOf(table contest.Table) (sizes []int) {
	for _, point := range table.Series[0].Points {
		sizes = append(sizes, point.Bytes)
	}
	return sizes
}
