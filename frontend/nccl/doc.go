// Package nccl holds the tests of libnccl.so.2 and librccl.so.1, whose source is the C in src and include.
package nccl
