package main

import (
	"github.com/shoal/shoal/internal/call"
	k "github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/reduce"
)

var expertConstants = []constant{
	{"MaxExperts", call.MaxExperts}, {"ScaledLength", call.ScaledLength}, {"DotSums", reduce.DotSums}, {"ExpertSlots", k.ExpertSlots},
	{"EntriesHeaderBytes", call.EntriesHeaderBytes}, {"DroppedEntry", call.DroppedEntry}, {"RepeatedRank", call.RepeatedRank},
	{"Nowhere", call.Nowhere}, {"MaxTopK", call.MaxTopK}, {"FewTokens", k.FewTokens}, {"MaxFewEntries", k.MaxFewEntries},
	{"RoutingSeal", call.RoutingSeal}, {"RoutingCall", call.RoutingCall}, {"RoutingRows", call.RoutingRows}, {"RoutingTokens", call.RoutingTokens},
	{"ByExpert", call.ByExpert}, {"TokensIn", call.TokensIn}, {"RowsOut", call.RowsOut}, {"TokensOut", call.TokensOut},
	{"RowsIn", call.RowsIn}, {"NumOrders", call.NumOrders},
	{"ListEntries", call.ListEntries}, {"PackTokens", call.PackTokens}, {"UnpackTokens", call.UnpackTokens}, {"PackRows", call.PackRows},
	{"AddRows", call.AddRows}, {"ListWeights", call.ListWeights}, {"WeighRows", call.WeighRows}, {"TakeDots", call.TakeDots},
	{"BadRouting", k.BadRouting}, {"ExpertOutOfRange", call.ExpertOutOfRange}, {"TooManyRows", call.TooManyRows},
	{"NoRouting", call.NoRouting}, {"OtherTokenCount", call.OtherTokenCount},
}
